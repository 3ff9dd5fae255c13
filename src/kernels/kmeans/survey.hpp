// A first look at the data: whether it is finite, and each column's range and spread.
#pragma once

#include "kernels/kmeans/data.hpp"

namespace smalt::kmeans {

template <class T>
struct GatherRows {
  static constexpr const char* kHeader = "kernels/kmeans/survey.hpp";

  Matrix rows;
  View<const i64> indices;
  View<T> gathered;

  void operator()(Group& group) const {
    if constexpr (target::Member::kSerial) {
      for (const i64 index : group.items(indices.size()))
        widen(rows, indices[index], 0, rows.columns, &gathered[index * rows.columns]);
    } else {
      for (const i64 item : group.items(gathered.size()))
        gathered[item] = element<T>(rows, indices[item / rows.columns], item % rows.columns);
    }
  }
};

template <class T>
struct ColumnStats {
  using Bits = typename Real<T>::Bits;

  Bits largest;  // Of magnitude_bits().
  // The greatest negated magnitude_bits(), which leaves zeros out and is zero if all are.
  Bits smallest_negated;
  T lowest = 1;  // Or one, if that is lower.
  // Of the scaled half differences from the origin, which cannot overflow, and of their squares.
  Wide<T> sum;
  Wide<T> squares;

  SMALT_INLINE void include(const ColumnStats& other) {
    largest = max(largest, other.largest);
    smallest_negated = max(smallest_negated, other.smallest_negated);
    lowest = min(lowest, other.lowest);
    sum += other.sum;
    squares += other.squares;
  }
};

// Each span's rows are dealt to `lanes` lanes, and each lane of each column has its own stats:
// neighbouring members then read neighbouring values, however few columns there are.
template <class T>
struct SurveyRows {
  static constexpr const char* kHeader = "kernels/kmeans/survey.hpp";
  static constexpr i64 kSlotsPerTask = 256;
  static constexpr int kBlock = kVectorWidth > 1 ? 256 : 16;

  Matrix rows;
  Spans spans;
  i64 lanes;
  View<const T> origin;
  T scale;
  View<const u8> counted;  // If present, the origin stands in for each row that has a zero here.
  View<ColumnStats<T>> partial;  // [span][lane][column]
  Tasks tasks;

  constexpr i64 slots() const { return lanes * rows.columns; }
  constexpr i64 task_count() const { return spans.count() * ceil_div(slots(), kSlotsPerTask); }

  void operator()(Group& group) const {
    const Spans pieces{slots(), kSlotsPerTask};
    for (const i64 task : group.tasks(task_count())) {
      if (!tasks.has(task)) continue;
      const i64 span = task / pieces.count();
      const i64 piece = task % pieces.count();
      const i64 end = spans.first(span) + spans.size(span);
      const View<ColumnStats<T>> stats = partial.slice(span * slots(), slots());
      if constexpr (kVectorWidth > 1) {
        for (const i64 first : Range(spans.first(span), end, kBlock * lanes)) {
          stream({first, end, stats, first == spans.first(span)}, pieces.first(piece),
                 pieces.size(piece));
        }
      } else {
        const i64 last = pieces.first(piece) + pieces.size(piece);
        for (const i64 slot : Range<i64>(pieces.first(piece) + group.rank(), last, group.size())) {
          stats[slot] = survey(spans.first(span), end, static_cast<u32>(slot));
        }
      }
    }
  }

 private:
  // Up to kBlock rows of every lane.
  struct Block {
    i64 first;
    i64 end;
    View<ColumnStats<T>> stats;
    bool is_first;
  };

  // The stats of `Width` slots over one block.
  template <int Width>
  struct BlockStats {
    typename ColumnStats<T>::Bits largest[Width] = {};
    typename ColumnStats<T>::Bits smallest_negated[Width] = {};
    T lowest[Width];
    T sum[Width] = {};
    T squares[Width] = {};

    SMALT_INLINE BlockStats() {
      for (T& value : lowest) value = 1;
    }

    SMALT_INLINE void add(i64 i, T value, T difference) {
      largest[i] = max(largest[i], magnitude_bits(value));
      smallest_negated[i] = max(smallest_negated[i], 0 - magnitude_bits(value));
      lowest[i] = min(lowest[i], value);
      sum[i] += difference;
      squares[i] += difference * difference;
    }

    SMALT_INLINE ColumnStats<T> of(i64 i) const {
      return {largest[i], smallest_negated[i], lowest[i], {sum[i], 0}, {squares[i], 0}};
    }
  };

  SMALT_INLINE T difference(T value, T half_origin) const {
    return multiply_add(value, T{0.5F}, -half_origin) * scale;
  }

  // One slot's stats over the rows from `start` to `end`.
  SMALT_INLINE ColumnStats<T> survey(i64 start, i64 end, u32 slot) const {
    const auto columns = static_cast<u32>(rows.columns);
    const u32 column = slot % columns;
    const T centre = origin[column];
    ColumnStats<T> stats{};
    for (const i64 first : Range(start + slot / columns, end, kBlock * lanes)) {
      // Beyond the end the last row stands in, so that no load waits for a branch.
      const int steps = first + (kBlock - 1) * lanes < end
                            ? kBlock
                            : static_cast<int>(ceil_div(end - first, lanes));
      const i64 offset = rows.offset(first, column);
      const i64 stride = lanes * rows.row_stride;
      T values[kBlock];
      load_values(rows, [&](int step) { return offset + min(step, steps - 1) * stride; }, values);
      if (!counted.empty()) {
        SMALT_UNROLL_ON_GPU
        for (int step = 0; step < kBlock; ++step) {
          if (counted[first + min(step, steps - 1) * lanes] == 0) values[step] = centre;
        }
      }
      BlockStats<1> running;
      SMALT_UNROLL_ON_GPU
      for (int step = 0; step < kBlock; ++step) {
        running.add(0, values[step], step < steps ? difference(values[step], centre / 2) : 0);
      }
      stats.include(running.of(0));
    }
    return stats;
  }

  // For a group of one, which takes `count` slots together so as to read memory in order.
  SMALT_OUTLINED void stream(const Block& block, i64 slot, i64 count) const {
    constexpr i64 kAhead = 4;
    const Matrix matrix = rows;
    const auto following = [&](i64 column) {
      return column + 1 == matrix.columns ? 0 : column + 1;
    };
    T centres[kSlotsPerTask];
    for (i64 i = 0, column = slot; i < count; ++i, column = following(column)) {
      centres[i] = origin[column] / 2;
    }
    const bool gapless = counted.empty() &&
                         (lanes == 1 || matrix.row_stride == matrix.columns * matrix.column_stride);
    BlockStats<kSlotsPerTask> running;
    T staged[kSlotsPerTask];
    for (const i64 first :
         Range(block.first, min(block.first + kBlock * lanes, block.end), lanes)) {
      const i64 real = min(count, (block.end - first) * matrix.columns - slot);
      for (i64 i = 0, row = first, column = slot; i < real && !gapless; ++i) {
        const bool counts = counted.empty() || counted[row] != 0;
        staged[i] = counts ? element<T>(matrix, row, column) : origin[column];
        column = following(column);
        row += column == 0 ? 1 : 0;
      }
      if (count < matrix.columns)
        prefetch_values(matrix, min(first + kAhead, block.end - 1), slot, count);
      const T* values = gapless ? row_values(matrix, first, slot, real, staged) : staged;
      for (i64 i = 0; i < real; ++i) running.add(i, values[i], difference(values[i], centres[i]));
    }
    for (i64 i = 0; i < count; ++i) {
      ColumnStats<T> stats = running.of(i);
      if (!block.is_first) stats.include(block.stats[slot + i]);
      block.stats[slot + i] = stats;
    }
  }
};

// A row's size class is 0 if all its values are, and else one more than its largest biased
// exponent.
template <class T>
inline constexpr int kSizeClasses = 2 * Real<T>::kBias + 3;

// Finds the rows that have a weight and are of a class below `ceiling`.
template <class T>
struct CountRows {
  static constexpr const char* kHeader = "kernels/kmeans/survey.hpp";

  Data<T> data;
  Spans spans;
  int ceiling;         // Zero spares reading the values, and puts every row in class 0.
  View<u8> counted;    // For each row.
  View<i64> counts;    // For each class; zero at first.
  View<i64> examples;  // For each span, its last counted row, or -1.
  Tasks tasks;

  void operator()(Group& group) const {
    for (const i64 span : group.tasks(spans.count())) {
      if (!tasks.has(span)) continue;
      i64 example = -1;
      int run_class = 0;  // Neighbours are often of one class, and then share an atomic.
      i64 run = 0;
      for (const i64 slot : group.each(spans.size(span))) {
        const i64 row = spans.first(span) + slot;
        const int found = ceiling == 0 ? 0 : size_class(row);
        const bool is_counted = data.weight(row) != 0 && found < max(ceiling, 1);
        counted[row] = is_counted ? 1 : 0;
        if (!is_counted) continue;
        example = row;
        if (found != run_class && run != 0) {
          group.atomic_add(counts, run_class, run);
          run = 0;
        }
        run_class = found;
        ++run;
      }
      if (run != 0) group.atomic_add(counts, run_class, run);
      example = group.max(example);
      if (group.rank() == 0) examples[span] = example;
    }
  }

 private:
  SMALT_INLINE int size_class(i64 row) const {
    typename Real<T>::Bits largest = 0;
    with_usual_type<T>(data.rows, [&](const Matrix& rows) {
      for (int column = 0; column < data.columns(); ++column)
        largest = max(largest, magnitude_bits(element<T>(rows, row, column)));
    });
    return largest == 0 ? 0 : static_cast<int>(largest >> Real<T>::kFractionBits) + 1;
  }
};

// Folds `partial`, which is [part][column], into the fewer parts of `folded`.
template <class T>
struct ReduceStats {
  static constexpr const char* kHeader = "kernels/kmeans/survey.hpp";

  View<const ColumnStats<T>> partial;
  View<ColumnStats<T>> folded;

  void operator()(Group& group) const {
    for (const i64 item : group.items(folded.size())) {
      ColumnStats<T> stats{};
      for (const i64 at : Range(item, partial.size(), folded.size())) stats.include(partial[at]);
      folded[item] = stats;
    }
  }
};

}  // namespace smalt::kmeans
