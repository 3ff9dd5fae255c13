#include "kmeans/survey.hpp"

#include <limits>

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

  explicit Neighbourhood(Source<T>& source) : origin(source.problem().columns) {
    constexpr i64 kSample = 31;
    const i64 rows = source.problem().rows;
    const i64 columns = source.problem().columns;
    const i64 count = std::min(kSample, rows);
    std::vector<i64> indices(count);
    for (i64 i = 0; i < count; ++i) indices[i] = i * rows / count;
    std::vector<T> sample = source.gather(indices).to_host();
    for (T& value : sample) {
      if (!is_finite(value)) value = 0;  // The survey will report it.
      largest = std::max(largest, std::abs(value));
    }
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

  // The floor makes a difference that overflows lie out of every filter's range, as they assume.
  T frame_scale(T largest_of_all) const {
    constexpr int kTypicalExponent = 5;
    return std::max(scale_for<T>(radius > 0 ? radius : largest_of_all, kTypicalExponent),
                    power_of_two<T>(-Real<T>::kBias / 2));
  }
};

template <class T>
void require_finite(std::span<const ColumnFacts<T>> facts, const char* what, DType dtype) {
  for (std::size_t column = 0; column < facts.size(); ++column) {
    const T largest = bit_cast<T>(facts[column].largest);
    if (is_finite(largest)) continue;
    throw std::invalid_argument(concat(
        "Input ", what, " contains ",
        std::isnan(largest) ? "NaN"
                            : concat("infinity or a value too large for dtype('", dtype, "')"),
        ". KMeans needs finite values: drop or replace those",
        facts.size() > 1 ? concat(" in column ", column, ".") : "."));
  }
}

}  // namespace

template <class T>
Survey<T>::Survey(Source<T>& source, T reach) : weighted_(source.problem().weighted) {
  const i64 rows = source.problem().rows;
  const Neighbourhood<T> near(source);
  units_.origin = near.origin;

  // The sample's magnitude nearly always serves for the variance, which saves a pass.
  look(source, scale_for<T>(near.largest, kTop<T> / 2));
  const T largest = bit_cast<T>(std::ranges::max(columns(), {}, &ColumnFacts<T>::largest).largest);
  if (const T safe = scale_for<T>(largest, kTop<T>); safe < units_.scale || near.largest == 0) {
    look(source, safe);
  }
  double variance = 0;
  for (const ColumnFacts<T>& column : columns()) {
    const double mean = to_double(column.sum) / static_cast<double>(rows);
    variance += std::max(to_double(column.squares) / static_cast<double>(rows) - mean * mean, 0.0);
  }
  const T scale = scale_for<T>(std::max(largest, reach), kTop<T>);
  mean_variance_ = std::ldexp(variance / source.problem().columns,
                              2 * (std::ilogb(scale) - std::ilogb(units_.scale)));

  units_.scale = scale;
  units_.weight_scale = scale_for<T>(bit_cast<T>(facts_.back().largest), 0);
  units_.frame_scale = near.frame_scale(largest);
  source.use(units_);
}

template <class T>
void Survey<T>::glance(Source<T>& source, T reach) {
  const Neighbourhood<T> near(source);
  const T largest = std::max(near.largest, reach);
  Units<T> units;
  units.origin = near.origin;
  units.scale = scale_for<T>(largest, kTop<T>);
  units.frame_scale = near.frame_scale(largest);
  source.use(units);
}

template <class T>
void Survey<T>::look(Source<T>& source, T scale) {
  units_.scale = scale;
  source.use(units_);
  facts_ = source.survey();
  require_finite<T>(columns(), "X", source.problem().dtype);
  require_finite<T>({&facts_.back(), 1}, "sample_weight", dtype_of<T>);
  if (weighted_ && facts_.back().largest == 0) {
    throw std::invalid_argument("Sample weights must contain at least one non-zero number.");
  }
}

// Deep enough to hold every product exactly, unless that would take more than 256 bits.
template <class T>
typename Survey<T>::SumsFormat Survey<T>::sums_format() const {
  const BitRange weight = bit_range(facts_.back());
  std::vector<BitRange> products;
  for (const ColumnFacts<T>& column : columns()) {
    const BitRange value = bit_range(column);
    products.push_back({value.bottom + weight.bottom, value.top + weight.top});
  }
  products.push_back(weighted_ ? weight : BitRange{0, 1});
  int depth = 1;
  for (const BitRange& range : products) {
    depth = std::clamp(ceil_div(range.top - range.bottom, Sums::kWordBits), depth, Sums::kMaxDepth);
  }
  SumsFormat format{{}, depth};
  for (const BitRange& range : products) {
    format.bottoms.push_back(range.top - depth * Sums::kWordBits);
  }
  return format;
}

template class Survey<float>;
template class Survey<double>;

}  // namespace smalt::kmeans
