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
  static constexpr int kBlock = kVectorWidth > 1 ? 64 : 16;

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
        const i64 last = pieces.first(piece) + pieces.size(piece);
        i64 done = pieces.first(piece);
        if constexpr (kVectorWidth > 1) {
          const bool gapless =
              lanes == 1 || (rows.row_stride == rows.columns && first + kBlock * lanes <= end);
          for (; gapless && is_usual<T>(rows) && done + kVectorWidth <= last;
               done += kVectorWidth) {
            survey<kVectorWidth>(as_usual<T>(rows), block, done);
          }
        }
        for (const i64 slot : Range<i64>(done + group.rank(), last, group.size())) {
          with_usual_type<T>(rows, [&](const Matrix& matrix) { survey<1>(matrix, block, slot); });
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

  // Surveys `Width` slots, which must be neighbours in memory.
  template <int Width>
  SMALT_INLINE void survey(const Matrix& matrix, const Block& block, i64 slot) const {
    using Bits = typename ColumnFacts<T>::Bits;
    const auto columns = static_cast<u32>(matrix.columns);
    const i64 first = block.first + static_cast<u32>(slot) / columns;
    const u32 column = static_cast<u32>(slot) % columns;
    T centre[Width];
    for (u32 i = 0, at = column; i < Width; ++i, at = at + 1 == columns ? 0 : at + 1)
      centre[i] = origin[at] * scale;
    Bits largest[Width] = {};
    Bits smallest_negated[Width] = {};
    T lowest[Width] = {};
    T sum[Width] = {};
    T squares[Width] = {};
    for (int step = 0; step < kBlock; ++step) {
      // Beyond the end the last row stands in, so that no load waits for a branch.
      const i64 row = first + step * lanes;
      const bool real = row < block.end;
      SMALT_VECTORISE
      for (i64 i = 0; i < Width; ++i) {
        const T value = element<T>(matrix, min(row, block.end - 1), column + i);
        largest[i] = max(largest[i], magnitude_bits(value));
        smallest_negated[i] = max(smallest_negated[i], 0 - magnitude_bits(value));
        lowest[i] = min(lowest[i], value);
        const T difference = real ? value * scale - centre[i] : 0;
        sum[i] += difference;
        squares[i] += difference * difference;
      }
    }
    for (int i = 0; i < Width; ++i) {
      ColumnFacts<T> facts{
          largest[i], smallest_negated[i], lowest[i], {sum[i], 0}, {squares[i], 0}};
      if (!block.is_first) facts.include(block.facts[slot + i]);
      block.facts[slot + i] = facts;
    }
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
