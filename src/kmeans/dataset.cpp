#include "kmeans/dataset.hpp"

#include <cmath>
#include <limits>

#include "kernels/kmeans/distances.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {
namespace {

// Scaled values stay below 2^kTop, which leaves room for the sum of 2^40 squares.
template <class T>
constexpr int kTop = Real<T>::kBias / 2 - 23;

// The power of two that brings `magnitude` just below 2^exponent, as far as T can.
template <class T>
T scale_for(double magnitude, int exponent) {
  constexpr int kLimit = Real<T>::kBias - 1;
  if (magnitude == 0) return 1;
  const int top = std::ilogb(std::min(magnitude, std::numeric_limits<double>::max())) + 1;
  return power_of_two<T>(std::clamp(exponent - top, -kLimit, kLimit));
}

// A data frame's usual layout. Uploading it as it lies spares the host a slow repacking.
bool is_column_major(const ArrayRef& array) {
  return array.matrix.row_stride == 1 && array.matrix.column_stride > 1;
}

ArrayRef transposed(const ArrayRef& array) { return {array.matrix.transposed(), array.queue}; }

// Every value of a column is a multiple of 2^bottom, and of magnitude below 2^top.
struct BitRange {
  int bottom = 0;
  int top = 0;
};

template <class T>
BitRange bit_range(const ColumnFacts<T>& facts) {
  if (facts.largest == 0) return {};
  return {to_binary(bit_cast<T>(0 - facts.smallest_negated)).exponent,
          std::ilogb(bit_cast<T>(facts.largest)) + 1};
}

// Where most rows lie, judged from a few of them.
template <class T>
struct Neighbourhood {
  std::vector<T> origin;
  double radius = 0;
  T largest = 0;

  Neighbourhood(std::vector<T> sample, i64 columns) : origin(columns) {
    for (T& value : sample) {
      if (!is_finite(value)) value = 0;  // The survey will report it.
      largest = std::max(largest, std::abs(value));
    }
    const i64 count = std::ssize(sample) / columns;
    const double unit = scale_for<T>(largest, 0);
    std::vector<T> values(count);
    std::vector<double> squares(count);
    for (i64 column = 0; column < columns; ++column) {
      for (i64 row = 0; row < count; ++row) values[row] = sample[row * columns + column];
      std::ranges::nth_element(values, values.begin() + count / 2);
      origin[column] = values[count / 2];
      for (i64 row = 0; row < count; ++row) {
        const double offset = sample[row * columns + column] * unit - origin[column] * unit;
        squares[row] += offset * offset;
      }
    }
    std::ranges::sort(squares);
    radius = std::sqrt(squares[count * 7 / 8]) / unit;
  }
};

}  // namespace

template <class T>
Dataset<T>::Dataset(const Queue& queue, const ArrayRef& rows,
                    const std::optional<ArrayRef>& weights, int clusters, T reach,
                    const std::function<void()>& poll)
    : rows_(StagedArray::input(queue, is_column_major(rows) ? transposed(rows) : rows, "X")),
      job_{queue,
           {is_column_major(rows) ? rows_.matrix().transposed() : rows_.matrix(), {}, 1, 1},
           {},
           clusters,
           poll ? poll : [] {}} {
  survey_rows(reach);
  if (!weights) return;
  job_.data.weights =
      weights_.emplace(StagedArray::input(queue, *weights, "sample_weight")).matrix();
  survey_weights();
}

template <class T>
Spans Dataset<T>::spans() const {
  const i64 wanted = job_.device().kind == DeviceKind::gpu ? 4096 : 512;
  return {rows(), round_up(ceil_div(rows(), wanted), 256)};
}

template <class T>
double Dataset<T>::unscaled(double square) const {
  return std::ldexp(square, -2 * std::ilogb(job_.data.scale));
}

template <class T>
Substitute Dataset<T>::substitute(Step step) const {
  Substitute found = tuned() ? tuned()->substitute(step, job_) : Substitute{};
  if (found.scratch_bytes == 0 && (step == Step::try_seeds || step == Step::transform)) {
    found.scratch_bytes = StagedTile<T>::kScratchBytes;
  }
  return found;
}

template <class T>
Buffer<T> Dataset<T>::gather(std::span<const i64> indices) const {
  const Buffer<i64> on_device(queue(), indices);
  Buffer<T> gathered(queue(), on_device.size() * columns());
  queue().launch(GatherRows<T>{job_.data.rows, on_device.view(), gathered.view()},
                 shape_for_items(job_.device(), gathered.size()));
  return gathered;
}

template <class T>
std::vector<ColumnFacts<T>> Dataset<T>::survey(const Matrix& matrix, View<const T> origin, T scale,
                                               const char* what) const {
  constexpr i64 kMostPartials = 1 << 18;
  constexpr i64 kRowsPerLane = 512;
  constexpr i64 kFanIn = 64;
  const i64 columns = matrix.columns;
  const i64 lanes = std::max<i64>(
      1, std::min(SurveyRows<T>::kSlotsPerTask / columns, matrix.rows / kRowsPerLane));
  const i64 most_spans = std::max<i64>(1, kMostPartials / (lanes * columns));
  const Spans spans{matrix.rows, std::max(ceil_div(matrix.rows, most_spans), lanes * kRowsPerLane)};
  Buffer<ColumnFacts<T>> partial(queue(), spans.count() * lanes * columns);
  const SurveyRows<T> kernel{matrix, spans, lanes, origin, scale, partial.view()};
  launch(kernel, kernel.task_count(), matrix.rows * columns);
  while (partial.size() > columns) {
    Buffer<ColumnFacts<T>> folded(queue(), ceil_div(partial.size() / columns, kFanIn) * columns);
    queue().launch(FoldFacts<T>{partial.view(), folded.view()},
                   shape_for_items(job_.device(), folded.size(), kFanIn));
    partial = std::move(folded);
  }

  std::vector<ColumnFacts<T>> facts = partial.to_host();
  for (i64 column = 0; column < columns; ++column) {
    const T largest = bit_cast<T>(facts[column].largest);
    if (is_finite(largest)) continue;
    throw std::invalid_argument(
        concat("Input ", what, " contains ",
               std::isnan(largest)
                   ? "NaN"
                   : concat("infinity or a value too large for dtype('", matrix.dtype, "')"),
               ". KMeans needs finite values: drop or replace those",
               columns > 1 ? concat(" in column ", column, ".") : "."));
  }
  return facts;
}

template <class T>
void Dataset<T>::survey_rows(T reach) {
  constexpr i64 kSample = 31;
  constexpr int kTypicalExponent = 5;
  std::vector<i64> indices(std::min(kSample, rows()));
  for (i64 i = 0; i < std::ssize(indices); ++i) indices[i] = i * rows() / std::ssize(indices);
  const Neighbourhood<T> near(gather(indices).to_host(), columns());
  origin_ = Buffer<T>(queue(), near.origin);

  // The sample's magnitude nearly always serves for the variance, which saves a pass.
  T scale = scale_for<T>(near.largest, kTop<T> / 2);
  facts_ = survey(job_.data.rows, origin_.view(), scale, "X");
  const T largest = bit_cast<T>(std::ranges::max(facts_, {}, &ColumnFacts<T>::largest).largest);
  if (const T safe = scale_for<T>(largest, kTop<T>); safe < scale || near.largest == 0) {
    scale = safe;
    facts_ = survey(job_.data.rows, origin_.view(), scale, "X");
  }
  job_.data.scale = scale_for<T>(std::max(largest, reach), kTop<T>);

  double variance = 0;
  for (const ColumnFacts<T>& column : facts_) {
    const double mean = to_double(column.sum) / static_cast<double>(rows());
    variance +=
        std::max(to_double(column.squares) / static_cast<double>(rows()) - mean * mean, 0.0);
  }
  mean_variance_ =
      std::ldexp(variance / columns(), 2 * (std::ilogb(job_.data.scale) - std::ilogb(scale)));
  // The floor makes a difference that overflows lie out of every filter's range, as they assume.
  const T frame_scale = scale_for<T>(near.radius > 0 ? near.radius : largest, kTypicalExponent);
  job_.frame = {origin_.view(), std::max(frame_scale, power_of_two<T>(-Real<T>::kBias / 2))};
}

template <class T>
void Dataset<T>::survey_weights() {
  const auto origin = Buffer<T>::zeros(queue(), 1);
  weight_facts_ = survey(job_.data.weights, origin.view(), 0, "sample_weight")[0];
  if (weight_facts_.largest == 0) {
    throw std::invalid_argument("Sample weights must contain at least one non-zero number.");
  }
  job_.data.weight_scale = scale_for<T>(bit_cast<T>(weight_facts_.largest), 0);
}

// Deep enough to hold every product exactly, unless that would take more than 256 bits.
template <class T>
typename Dataset<T>::SumsFormat Dataset<T>::sums_format() const {
  constexpr int kMaxDepth = 8;
  const BitRange weight = bit_range(weight_facts_);
  std::vector<BitRange> products;
  for (const ColumnFacts<T>& column : facts_) {
    const BitRange value = bit_range(column);
    products.push_back({value.bottom + weight.bottom, value.top + weight.top});
  }
  products.push_back(weights_ ? weight : BitRange{0, 1});
  int depth = 1;
  for (const BitRange& range : products) {
    depth = std::clamp(ceil_div(range.top - range.bottom, Sums::kWordBits), depth, kMaxDepth);
  }
  SumsFormat format{{}, depth};
  for (const BitRange& range : products) {
    format.bottoms.push_back(range.top - depth * Sums::kWordBits);
  }
  return format;
}

template class Dataset<float>;
template class Dataset<double>;

}  // namespace smalt::kmeans
