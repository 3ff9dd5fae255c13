#include "kmeans/algorithm/survey.hpp"

#include <cstring>
#include <numeric>

#include "kernels/kmeans/bit_range.hpp"
#include "kmeans/checks.hpp"
#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt::kmeans {
namespace {

// The extreme magnitudes of all the columns together.
template <class T>
ColumnStats<T> joined(std::span<const ColumnStats<T>> columns) {
  ColumnStats<T> all{};
  for (const ColumnStats<T>& column : columns) {
    all.largest = std::max(all.largest, column.largest);
    all.smallest_negated = std::max(all.smallest_negated, column.smallest_negated);
  }
  return all;
}

// Of a survey's stats, which end with the weights'.
template <class T>
T largest_value(const std::vector<ColumnStats<T>>& stats) {
  return bit_cast<T>(joined<T>({stats.data(), stats.size() - 1}).largest);
}

// A sampled value costs what surveying a dozen does, which matters if the rows are few and wide.
constexpr i64 kFewestSampled = 7;

std::vector<i64> evenly_spread(const Problem& problem, i64 count = kSampleRows) {
  constexpr i64 kCheapValues = 1 << 13;
  const i64 rows = problem.rows;
  const i64 repaid = std::max({kFewestSampled, rows / 64, kCheapValues / problem.columns});
  std::vector<i64> sample(std::min({count, repaid, rows}));
  for (i64 i = 0; i < std::ssize(sample); ++i) sample[i] = i * rows / std::ssize(sample);
  return sample;
}

// Of a few rows. An odd-even transposition sort has no branches, so it takes many columns at once.
template <class T>
std::vector<T> column_medians(std::span<const T> rows, i64 columns) {
  constexpr i64 kStrip = 16;
  const i64 count = std::ssize(rows) / columns;
  std::vector<T> medians;
  medians.reserve(columns);
  std::vector<T> strip(count * kStrip);
  for (i64 first = 0; first < columns; first += kStrip) {
    const i64 width = std::min(kStrip, columns - first);
    for (i64 row = 0; row < count; ++row) {
      const T* const from = &rows[row * columns + first];
      // A copy of a fixed size needs no call.
      width == kStrip ? std::memcpy(&strip[row * kStrip], from, kStrip * sizeof(T))
                      : std::memcpy(&strip[row * kStrip], from, width * sizeof(T));
    }
    for (i64 round = 0; round < count; ++round) {
      for (i64 row = round % 2; row + 1 < count; row += 2) {
        T* const pair = &strip[row * kStrip];
        for (i64 i = 0; i < kStrip; ++i) {
          const T one = pair[i];
          const T other = pair[kStrip + i];
          pair[i] = one < other ? one : other;
          pair[kStrip + i] = other < one ? one : other;
        }
      }
    }
    const T* const middle = &strip[count / 2 * kStrip];
    medians.insert(medians.end(), middle, middle + width);
  }
  return medians;
}

template <class Sum, class T>
Sum square_from(const std::vector<T>& origin, const T* row) {
  constexpr i64 kLanes = 32;  // A fixed count, with a sum each, lets the compiler use vectors.
  const auto square = [&](i64 at) {
    const Sum difference = Sum{row[at]} - origin[at];
    return difference * difference;
  };
  Sum sums[kLanes] = {};
  i64 done = 0;
  for (; done + kLanes <= std::ssize(origin); done += kLanes) {
    for (i64 lane = 0; lane < kLanes; ++lane) sums[lane] += square(done + lane);
  }
  for (; done < std::ssize(origin); ++done) sums[0] += square(done);
  return std::reduce(sums, sums + kLanes);
}

// Rows would make the variance meaningless if they are 2^kGap times as large as all smaller ones,
// and either few or so large that their squares overflow float32.
constexpr int kGap = 24;
constexpr int kHuge = 63;

// The lowest size class of such rows, or zero.
template <class T>
int class_beyond_gap(const std::vector<i64>& counts) {
  const i64 rows = std::reduce(counts.begin() + 1, counts.end());
  i64 below = 0;
  for (int size = 1, last = 0; size < std::ssize(counts); ++size) {
    if (counts[size] == 0) continue;
    const bool is_huge = size - 1 - Real<T>::kBias >= kHuge;
    if (below > 0 && size - last > kGap && (2 * below > rows || is_huge)) return size;
    below += counts[size];
    last = size;
  }
  return 0;
}

template <class T>
Moments moments_of(const std::vector<ColumnStats<T>>& stats, const SurveyOptions<T>& survey_options,
                   i64 rows) {
  // It holds the square of any unit.
  using Sum = std::conditional_t<is_same<T, float>, double, Total>;
  const Sum unit = 2 / Sum{survey_options.scale};
  const auto mean_of = [&](Wide<T> sum) {
    return (Sum{sum.high} + sum.low) / static_cast<Sum>(rows);
  };
  std::vector<double> mean(survey_options.origin.size());
  Sum variances = 0;
  for (std::size_t column = 0; column < mean.size(); ++column) {
    const Sum offset = mean_of(stats[column].sum);
    mean[column] = static_cast<double>(survey_options.origin[column] + offset * unit);
    variances += std::max<Sum>(mean_of(stats[column].squares) - offset * offset, 0);
  }
  Moments moments;
  moments.mean_variance = variances * unit * unit / static_cast<Sum>(mean.size());
  moments.mean = std::move(mean);
  return moments;
}

template <class T>
void require_finite(std::span<const ColumnStats<T>> stats, const char* what, DType dtype) {
  for (std::size_t column = 0; column < stats.size(); ++column) {
    const T largest = bit_cast<T>(stats[column].largest);
    if (is_finite(largest)) continue;
    throw std::invalid_argument(concat(
        "Input ", what, " contains ",
        std::isnan(largest) ? "NaN"
                            : concat("infinity or a value too large for dtype('", dtype, "')"),
        ". KMeans needs finite values: drop or replace those",
        stats.size() > 1 ? concat(" in column ", column, ".") : "."));
  }
}

}  // namespace

template <class T>
SampleStats<T>::SampleStats(Source<T>& source)
    : SampleStats(source, evenly_spread(source.problem())) {}

template <class T>
SampleStats<T>::SampleStats(Source<T>& source, const std::vector<i64>& sample) {
  const i64 columns = source.problem().columns;
  const i64 count = std::ssize(sample);
  // A CPU needs no second copy, but a recording must still refuse the download.
  const bool is_in_place = source.device().uses_host_memory && !Recorder::current();
  const Buffer<T> gathered = source.gather(sample);
  std::vector<T> copy = is_in_place ? std::vector<T>() : gathered.to_host();
  const std::span<T> rows(is_in_place ? gathered.data() : copy.data(), gathered.size());
  std::vector<T> sizes(count);
  for (i64 row = 0; row < count; ++row) {
    const std::span<T> values = rows.subspan(row * columns, columns);
    sizes[row] = largest_or_nan<T>(values);
    if (is_finite(sizes[row])) continue;
    for (T& value : values) value = is_finite(value) ? value : 0;  // The survey will report it.
    sizes[row] = largest_or_nan<T>(values);
  }
  largest = std::ranges::max(sizes);
  std::erase(sizes, 0);
  if (2 * std::ssize(sizes) > count && count >= kFewestSampled)
    least_size = std::ranges::min(sizes);

  origin = column_medians<T>(rows, columns);
  std::vector<Total> squares(count);
  for (i64 row = 0; row < count; ++row) {
    const T* const values = &rows[row * columns];
    const T quick = square_from<T>(origin, values);
    const bool is_reliable =
        is_finite(quick) && quick > least_reliable_square<T>(static_cast<int>(columns));
    if (!std::equal(origin.begin(), origin.end(), values))
      squares[row] = is_reliable ? quick : square_from<Total>(origin, values);
  }
  // It takes in seven rows of eight, but none that would crowd the nearer half into a point.
  std::ranges::sort(squares);
  const Total most = std::ldexp(squares[count / 2], 2 * kGap);
  i64 at = count * 7 / 8;
  while (most > 0 && squares[at] > most) --at;
  radius = std::sqrt(squares[at]);
}

template <class T>
Survey<T>::Survey(Source<T>& source, T reach, i64 sample_rows)
    : weighted_(source.problem().weighted),
      near_(source, evenly_spread(source.problem(), sample_rows)),
      stats_(source.survey({near_.origin, near_.bulk_scale(near_.largest)})),
      extremes_(joined(columns())) {
  const T largest = bit_cast<T>(extremes_.largest);
  if (!is_finite(largest)) require_finite<T>(columns(), "X", source.problem().dtype);
  require_finite<T>({&stats_.back(), 1}, "sample_weight", dtype_of<T>);
  units_.origin = near_.origin;
  units_.bulk_scale = near_.bulk_scale(largest);
  units_.scale = scale_for<T>(std::max(largest, reach), kTop<T>);
  units_.weight_scale = scale_for<T>(bit_cast<T>(stats_.back().largest), 0);
  const int least_square = 2 * (BitRange::of(extremes_).bottom + std::ilogb(units_.scale));
  const int least_weight = BitRange::of(stats_.back()).bottom + std::ilogb(units_.weight_scale);
  units_.is_wide = std::min(least_square, 0) + least_weight <= -Real<T>::kBias;
  units_.has_weightless = stats_.back().lowest <= 0;
  source.use(units_);
}

template <class T>
void Survey<T>::glance(Source<T>& source, T reach) {
  const SampleStats<T> near(source);
  const T largest = std::max(near.largest, reach);
  source.use({near.origin, near.bulk_scale(largest), scale_for<T>(largest, kTop<T>)});
}

template <class T>
void Survey<T>::require_weight() const {
  if (has_weight()) return;
  throw std::invalid_argument("Sample weights must contain at least one non-zero number.");
}

template <class T>
bool Survey<T>::bulk_scale_suits(std::span<const T> points) const {
  ColumnStats<T> all = extremes_;
  for (const T value : points) all.include({magnitude_bits(value), 0 - magnitude_bits(value)});
  const BitRange range = BitRange::of(all);
  const int shift = std::ilogb(units_.bulk_scale);
  return range.top + shift <= kTop<T> && 2 * (range.bottom + shift) > -Real<T>::kBias;
}

template <class T>
Moments Survey<T>::moments(Source<T>& source) const {
  SampleStats<T> near = near_;
  SurveyOptions<T> survey_options{near.origin, near.bulk_scale(near.largest)};
  std::vector<ColumnStats<T>> recounted;
  const auto stats = [&]() -> const auto& { return recounted.empty() ? stats_ : recounted; };
  i64 rows = source.problem().rows;
  const auto count_below = [&](int ceiling) {
    const RowCounts row_counts = source.row_counts(ceiling);
    rows = std::reduce(row_counts.counts.begin(), row_counts.counts.end());
    near = SampleStats<T>(source, row_counts.examples);
    survey_options = {near.origin, near.bulk_scale(near.largest), ceiling};
    recounted = source.survey(survey_options);
  };
  if (units_.has_weightless) count_below(0);
  if (const Total largest =
          recounted.empty() ? bit_cast<T>(extremes_.largest) : largest_value(recounted);
      largest > std::ldexp(Total{near.least_size}, kGap) ||
      largest >= std::ldexp(Total{1}, kHuge)) {
    const int ceiling = class_beyond_gap<T>(source.row_counts(kSizeClasses<T>).counts);
    if (ceiling > 0) count_below(ceiling);
  }

  // The sample's scale nearly always serves, which saves a pass.
  Moments moments = moments_of(stats(), survey_options, rows);
  if (std::isfinite(moments.mean_variance) && near.radius > 0) return moments;
  survey_options.scale = scale_for<T>(largest_value(stats()), kTop<T>);
  return moments_of(source.survey(survey_options), survey_options, rows);
}

// Deep enough to hold every product exactly.
template <class T>
SumsFormat Survey<T>::sums_format() const {
  const BitRange weight = BitRange::of(stats_.back());
  const BitRange last = weighted_ ? weight : BitRange{0, 1};
  std::vector<i32> exponents(stats_.size(), last.top);
  int widest = last.top - last.bottom;
  for (std::size_t column = 0; column + 1 < stats_.size(); ++column) {
    const BitRange range = BitRange::of(stats_[column]) * weight;
    widest = max(widest, range.top - range.bottom);
    exponents[column] = range.top;
  }
  const int depth = BitRange{.top = widest}.depth();
  for (i32& exponent : exponents) exponent = BitRange{.top = exponent}.bottom_at(depth);
  return {std::move(exponents), depth};
}

template struct SampleStats<float>;
template struct SampleStats<double>;
template class Survey<float>;
template class Survey<double>;

}  // namespace smalt::kmeans
