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
  static constexpr int kBlock = 16;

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
        for (const i64 member : group.each(pieces.size(piece))) {
          const auto slot = static_cast<u32>(pieces.first(piece) + member);
          const auto columns = static_cast<u32>(rows.columns);
          ColumnFacts<T> facts = survey(first + slot / columns, end, slot % columns);
          if (first != spans.first(span)) facts.include(partial[span * slots() + slot]);
          partial[span * slots() + slot] = facts;
        }
      }
    }
  }

 private:
  SMALT_INLINE ColumnFacts<T> survey(i64 first, i64 end, i64 column) const {
    ColumnFacts<T> facts{};
    if (first >= end) return facts;
    // Beyond the end the first value stands in, so that no load waits for a branch.
    T values[kBlock];
    with_usual_type<T>(rows, [&](const Matrix& matrix) {
      SMALT_UNROLL
      for (int step = 0; step < kBlock; ++step) {
        const i64 row = first + step * lanes;
        values[step] = element<T>(matrix, row < end ? row : first, column);
      }
    });
    const T centre = origin[column] * scale;
    SMALT_UNROLL
    for (int step = 0; step < kBlock; ++step) {
      const auto bits = magnitude_bits(values[step]);
      facts.largest = max(facts.largest, bits);
      facts.smallest_negated = max(facts.smallest_negated, 0 - bits);
      facts.lowest = min(facts.lowest, values[step]);
      const T difference = first + step * lanes < end ? values[step] * scale - centre : 0;
      facts.sum.high += difference;
      facts.squares.high += difference * difference;
    }
    return facts;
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
