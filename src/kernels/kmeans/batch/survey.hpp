// The survey of every problem of a batch, with no help from the host.
//
// It settles only ordinary problems. It leaves to a fit of its own any problem that is in error, or
// whose values need more than Bounded arithmetic, or that may hold fill values.
#pragma once

#include "kernels/kmeans/batch/problems.hpp"
#include "kernels/kmeans/bit_range.hpp"
#include "kernels/kmeans/nearest.hpp"

namespace smalt::kmeans {

template <class T>
struct SurveyProblems {
  static constexpr const char* kHeader = "kernels/kmeans/batch/survey.hpp";
  // Groups can share kRanges and kSpread. Only a tolerance needs the last two.
  enum Step : u8 { kRanges = 1, kUnits = 2, kSpread = 4, kTolerance = 8 };
  static constexpr int kSample = 15;

  // How SurveyRows goes through one matrix.
  struct Scan {
    Spans spans;
    i64 lanes;
    Slot<ColumnStats<T>> stats;
  };

  Problems<T> problems;
  View<const T> given;  // The initial centres of each problem's starts, if there are any.
  View<const T> zeros;  // One for each column.
  i64 starts;
  bool is_cosine;
  T tolerance;  // Relative to the mean variance.
  int top;      // Scaled values stay below 2^top.
  Scan of_values;
  Scan of_weights;
  Slot<u8> has_weight;  // For each row, if there are weights.
  Slot<i64> sample;     // Rows that have one.
  Slot<T> measures;     // Of those rows: squared distances from the origin, then sizes.
  Arena arena;
  Steps steps;

  void operator()(Group& group) const {
    const i64 problem = steps.task(group);
    const View<u8> memory = arena.take(group, problem);
    const Group part = steps.part(group);
    if (steps.has(kRanges)) find_ranges(part, problem, memory);
    if (steps.has(kUnits)) {
      const ProblemUnits<T> units = settle_units(part, problem, memory);
      if (part.rank() == 0) problems.units[problem] = units;
      part.barrier();
    }
    if (tolerance == 0 || !steps.has(kSpread | kTolerance)) return;
    const ProblemUnits<T> units = problems.units[problem];
    if (units.depth == 0) return;
    if (steps.has(kSpread)) {
      scan(part, of_values, problems.data_of(problem, units).rows, problems.origin_of(problem),
           units.scale, has_weight.in(memory), memory);
    }
    if (steps.has(kTolerance)) settle_tolerance(part, problem, units, memory);
  }

 private:
  using Bits = typename Real<T>::Bits;

  static SMALT_STEP void scan(Group part, Scan how, Matrix matrix, View<const T> origin, T scale,
                              View<const u8> counted, View<u8> memory) {
    SurveyRows<T> kernel{matrix, how.spans, how.lanes,           origin,
                         scale,  counted,   how.stats.in(memory)};
    kernel.tasks = {0, kernel.task_count()};
    run_step(part, kernel);
  }

  // Returns each column's stats. ReduceStats can work in place, since no item reads another's.
  static SMALT_INLINE View<const ColumnStats<T>> fold(const Group& group,
                                                      View<ColumnStats<T>> stats, i64 columns) {
    constexpr i64 kFanIn = 16;
    while (stats.size() > columns) {
      const auto folded = stats.slice(0, ceil_div(stats.size() / columns, kFanIn) * columns);
      run_step(group, ReduceStats<T>{stats, folded});
      stats = folded;
    }
    return stats;
  }

  SMALT_INLINE void find_ranges(const Group& part, i64 problem, View<u8> memory) const {
    const Data<T> data = problems.data_of(problem, {});
    const View<u8> marks = has_weight.in(memory);
    for (const i64 row : part.items(marks.size())) marks[row] = data.weight(row) != 0 ? 1 : 0;
    // Any origin will do, since the sums are not used.
    scan(part, of_values, data.rows, zeros, 0, {}, memory);
    if (data.weighted()) scan(part, of_weights, data.weights, zeros, 0, {}, memory);
  }

  SMALT_INLINE ProblemUnits<T> settle_units(const Group& group, i64 problem,
                                            View<u8> memory) const {
    // Phase 1: refuse what an ordinary fit refuses, and negative weights.
    const View<const ColumnStats<T>> columns =
        fold(group, of_values.stats.in(memory), problems.columns);
    const bool is_weighted = !problems.weights.empty();
    ColumnStats<T> weights{};
    if (is_weighted) weights = fold(group, of_weights.stats.in(memory), 1)[0];
    ColumnStats<T> all{};
    for (const i64 column : group.each(columns.size())) all.include(columns[column]);
    all = {group.max(all.largest), group.max(all.smallest_negated)};
    const T largest = bit_cast<T>(all.largest);
    const T reach = bit_cast<T>(max(all.largest, reach_of_given(group, problem)));
    const T heaviest = bit_cast<T>(weights.largest);
    if (!is_finite(reach) || !is_finite(heaviest) || weights.lowest < 0) return {};
    if (is_weighted && heaviest == 0) return {};

    // Phase 2: scales at which no weighted squared distance overflows, and none may underflow.
    const int shift = shift_for(reach, top);
    const int weight_shift = shift_for(heaviest, 0);
    const BitRange weight = BitRange::of(weights);
    const int least = min(2 * (BitRange::of(all).bottom + shift), 0) + weight.bottom + weight_shift;
    if (least <= Real<T>::kFractionBits - Real<T>::kBias) return {};
    ProblemUnits<T> units{power_of_two<T>(shift), power_of_two<T>(weight_shift)};

    // Phase 3: the format of the sums, whose last column is the weight.
    const auto products = [&](int column) {
      if (column < problems.columns) return BitRange::of<T>(columns[column]) * weight;
      return is_weighted ? weight : BitRange{0, 1};
    };
    for (const int column : group.each(problems.columns + 1))
      units.depth = max(units.depth, products(column).depth());
    units.depth = group.max(units.depth);
    if (units.depth > Sums::kUsualDepth) return {};
    for (const int column : group.each(problems.columns + 1))
      problems.bottoms_of(problem)[column] = products(column).bottom_at(units.depth);

    // Phase 4: the frame, from a sample. Rows far larger than those may be fill values, which the
    // variance must leave out.
    constexpr int kGapBits = 24;
    constexpr int kHugeBits = 63;
    const View<T> measured = measure_sample(group, problem, units, weights.lowest == 0, memory);
    const T least_size = ranked(0, [&](int index) -> T {
      const T size = measured[kSample + index];
      return size > 0 ? size : largest;
    });
    const bool may_hold_fills =
        largest > least_size * power_of_two<T>(kGapBits) || largest >= power_of_two<T>(kHugeBits);
    if (tolerance > 0 && may_hold_fills) return {};
    const auto square = [&](int index) -> T { return measured[index]; };
    const T median = ranked(kSample / 2, square);
    const T outer = ranked(kSample * 7 / 8, square);
    const bool is_crowding = median > 0 && outer > median * power_of_two<T>(2 * kGapBits);
    const T radius = outer > 0 ? sqrt(is_crowding ? median : outer) : largest * units.scale;
    units.frame_scale = power_of_two<T>(max(shift + shift_for(radius, 5), -Real<T>::kBias / 2));
    return units;
  }

  // The exponent of the power of two that brings `magnitude` just below 2^exponent, if T has it.
  static SMALT_INLINE int shift_for(T magnitude, int exponent) {
    constexpr int kLimit = Real<T>::kBias - 1;
    return magnitude == 0 ? 0 : clamp(exponent - exponent_above(magnitude), -kLimit, kLimit);
  }

  // The bits of the largest value of the given centres; infinity's if the metric cannot use one.
  SMALT_INLINE Bits reach_of_given(const Group& group, i64 problem) const {
    const i64 centres = given.empty() ? 0 : starts * problems.clusters;
    Bits reach = 0;
    for (const i64 centre : group.each(centres)) {
      const View<const T> point =
          given.slice((problem * centres + centre) * problems.columns, problems.columns);
      Bits size = 0;
      for (int column = 0; column < problems.columns; ++column)
        size = max(size, magnitude_bits<T>(point[column]));
      if (is_cosine && is_finite(bit_cast<T>(size)))
        size = magnitude_bits(size == 0 ? infinity<T>() : T{1});
      reach = max(reach, size);
    }
    return group.max(reach);
  }

  // Takes a row with a weight from each of kSample stretches, and makes their medians the origin.
  SMALT_INLINE View<T> measure_sample(const Group& group, i64 problem, const ProblemUnits<T>& units,
                                      bool has_weightless, View<u8> memory) const {
    const Data<T> data = problems.data_of(problem, units);
    const View<i64> rows = sample.in(memory);
    const auto start = [&](int stretch) { return stretch * problems.rows / kSample; };
    int count = 0;
    for (int stretch = 0; stretch < kSample; ++stretch) {
      i64 row = start(stretch);
      if (has_weightless) {
        const i64 end = start(stretch + 1);
        for (row += group.rank(); row < end && data.weight(row) == 0;) row += group.size();
        row = group.min(row);
        if (row >= end) continue;
      }
      if (group.rank() == 0) rows[count] = row;
      ++count;
    }
    group.barrier();

    const View<T> origin = problems.origin_of(problem);
    for (const int column : group.each(problems.columns)) {
      origin[column] = ranked(kSample / 2, [&](int index) {
        return element<T>(data.rows, rows[index % count], column);
      });
    }
    group.barrier();

    const View<T> measured = measures.in(memory);
    for (const int index : group.each(kSample)) {
      const i64 row = rows[index % count];
      measured[index] = distance<Solo>(data, row, [&](i64 column) -> T { return origin[column]; });
      T size = 0;
      for (int column = 0; column < problems.columns; ++column)
        size = max(size, abs(element<T>(data.rows, row, column)));
      measured[kSample + index] = size;
    }
    group.barrier();
    return measured;
  }

  // Of kSample values, the one that sorting would put at `place`: the greatest that has at most so
  // many below it.
  template <class Value>
  static SMALT_INLINE T ranked(int place, const Value& value) {
    T values[kSample];
    SMALT_UNROLL_ON_GPU
    for (int index = 0; index < kSample; ++index) values[index] = value(index);
    T found = -infinity<T>();
    for (const T candidate : values) {
      int below = 0;
      for (const T other : values) below += other < candidate ? 1 : 0;
      if (below <= place) found = max(found, candidate);
    }
    return found;
  }

  SMALT_INLINE void settle_tolerance(const Group& group, i64 problem, ProblemUnits<T> units,
                                     View<u8> memory) const {
    const View<const u8> marks = has_weight.in(memory);
    i32 rows = 0;
    for (const i64 row : group.each(marks.size())) rows += marks[row];
    const auto count = static_cast<T>(marks.empty() ? problems.rows : group.sum(rows));
    const View<const ColumnStats<T>> columns =
        fold(group, of_values.stats.in(memory), problems.columns);
    T total = 0;
    for (const i64 column : group.each(columns.size())) {
      const ColumnStats<T> stats = columns[column];
      const T offset = stats.sum.high / count;
      total += max(stats.squares.high / count - offset * offset, T{0});
    }
    // The stats are of half differences.
    units.tolerance = 4 * group.sum(total) / static_cast<T>(problems.columns) * tolerance;
    if (group.rank() == 0) problems.units[problem] = units;
  }
};

}  // namespace smalt::kmeans
