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
    for (const i64 item : group.items(gathered.size())) {
      gathered[item] = element<T>(rows, indices[item / rows.columns], item % rows.columns);
    }
  }
};

template <class T>
struct ColumnFacts {
  using Bits = typename Real<T>::Bits;

  Bits largest;  // Of magnitude_bits().
  // The greatest negated magnitude_bits(), which leaves zeros out and is zero if all are.
  Bits smallest_negated;
  T lowest;  // Or zero, if that is lower.
  // Of the scaled differences from the origin, and of their squares.
  Wide<T> sum;
  Wide<T> squares;

  SMALT_INLINE void include(const ColumnFacts& other) {
    largest = max(largest, other.largest);
    smallest_negated = max(smallest_negated, other.smallest_negated);
    lowest = min(lowest, other.lowest);
    sum += other.sum;
    squares += other.squares;
  }
};

// Each span's rows are dealt to `lanes` lanes, and each lane of each column has its own facts:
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
  View<ColumnFacts<T>> partial;  // [span][lane][column]

  constexpr i64 slots() const { return lanes * rows.columns; }
  constexpr i64 task_count() const { return spans.count() * ceil_div(slots(), kSlotsPerTask); }

  void operator()(Group& group) const {
    const Spans pieces{slots(), kSlotsPerTask};
    for (const i64 task : group.tasks(task_count())) {
      const i64 span = task / pieces.count();
      const i64 piece = task % pieces.count();
      const i64 end = spans.first(span) + spans.size(span);
      for (i64 first = spans.first(span); first < end; first += kBlock * lanes) {
        const Block block{first, end, partial.slice(span * slots(), slots()),
                          first == spans.first(span)};
        if constexpr (kVectorWidth > 1) {
          stream(block, pieces.first(piece), pieces.size(piece));
        } else {
          const i64 last = pieces.first(piece) + pieces.size(piece);
          for (const i64 slot :
               Range<i64>(pieces.first(piece) + group.rank(), last, group.size())) {
            with_usual_type<T>(rows, [&](const Matrix& matrix) { survey(matrix, block, slot); });
          }
        }
      }
    }
  }

 private:
  // Up to kBlock rows of every lane.
  struct Block {
    i64 first;
    i64 end;
    View<ColumnFacts<T>> facts;
    bool is_first;
  };

  // The facts of `Width` slots over one block.
  template <int Width>
  struct Tally {
    typename ColumnFacts<T>::Bits largest[Width] = {};
    typename ColumnFacts<T>::Bits smallest_negated[Width] = {};
    T lowest[Width] = {};
    T sum[Width] = {};
    T squares[Width] = {};

    SMALT_INLINE void add(i64 i, T value, T difference) {
      largest[i] = max(largest[i], magnitude_bits(value));
      smallest_negated[i] = max(smallest_negated[i], 0 - magnitude_bits(value));
      lowest[i] = min(lowest[i], value);
      sum[i] += difference;
      squares[i] += difference * difference;
    }

    SMALT_INLINE void write(i64 i, const Block& block, i64 slot) const {
      ColumnFacts<T> facts{
          largest[i], smallest_negated[i], lowest[i], {sum[i], 0}, {squares[i], 0}};
      if (!block.is_first) facts.include(block.facts[slot]);
      block.facts[slot] = facts;
    }
  };

  SMALT_INLINE void survey(const Matrix& matrix, const Block& block, i64 slot) const {
    const auto columns = static_cast<u32>(matrix.columns);
    const i64 first = block.first + static_cast<u32>(slot) / columns;
    const u32 column = static_cast<u32>(slot) % columns;
    const T centre = origin[column] * scale;
    Tally<1> tally;
    for (int step = 0; step < kBlock; ++step) {
      // Beyond the end the last row stands in, so that no load waits for a branch.
      const i64 row = first + step * lanes;
      const T value = element<T>(matrix, min(row, block.end - 1), column);
      tally.add(0, value, row < block.end ? value * scale - centre : 0);
    }
    tally.write(0, block, slot);
  }

  // For a group of one, which takes `count` slots together so as to read memory in order.
  SMALT_INLINE void stream(const Block& block, i64 slot, i64 count) const {
    const Matrix matrix = rows;
    const auto following = [&](i64 column) {
      return column + 1 == matrix.columns ? 0 : column + 1;
    };
    T centres[kSlotsPerTask];
    for (i64 i = 0, column = slot; i < count; ++i, column = following(column)) {
      centres[i] = origin[column] * scale;
    }
    const bool gapless = is_usual<T>(matrix) && (lanes == 1 || matrix.row_stride == matrix.columns);
    Tally<kSlotsPerTask> tally;
    T staged[kSlotsPerTask];
    for (const i64 first :
         Range(block.first, min(block.first + kBlock * lanes, block.end), lanes)) {
      const i64 real = min(count, (block.end - first) * matrix.columns - slot);
      for (i64 i = 0, row = first, column = slot; i < real && !gapless; ++i) {
        staged[i] = element<T>(matrix, row, column);
        column = following(column);
        row += column == 0 ? 1 : 0;
      }
      const T* values =
          gapless ? matrix.values<const T>().data() + matrix.offset(first, slot) : staged;
      for (i64 i = 0; i < real; ++i) tally.add(i, values[i], values[i] * scale - centres[i]);
    }
    for (i64 i = 0; i < count; ++i) tally.write(i, block, slot + i);
  }
};

// Folds `partial`, which is [part][column], into the fewer parts of `folded`.
template <class T>
struct FoldFacts {
  static constexpr const char* kHeader = "kernels/kmeans/survey.hpp";

  View<const ColumnFacts<T>> partial;
  View<ColumnFacts<T>> folded;

  void operator()(Group& group) const {
    for (const i64 item : group.items(folded.size())) {
      ColumnFacts<T> facts{};
      for (const i64 at : Range(item, partial.size(), folded.size())) facts.include(partial[at]);
      folded[item] = facts;
    }
  }
};

}  // namespace smalt::kmeans
