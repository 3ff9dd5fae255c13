// TrySeeds for wide rows, in two kernels. The first stores every distance, which takes little
// memory beside such rows. It can then divide even a few rows among all the threads, and DrawSeeds
// need not measure them again.
#pragma once

#include "kernels/kmeans/seeding/rounds.hpp"

namespace smalt::kmeans {

// For so few rows TrySeeds stores its distances too, or the draws would measure as many again.
inline constexpr i64 kMostShortRows = 4096;

// The arguments of a back end's kernel that sets `squares` to the scaled squared distances.
template <class T>
struct MeasureTrials {
  static constexpr int kFewestColumns = 80;
  static constexpr int kMostPoints = 2 * kPointsPerBatch;
  static constexpr int kRowsPerTask = 16;

  Data<T> data;
  Points<T> points;
  View<T> squares;  // [point][row]
  Tasks tasks;
  View<const u8> marks = {};  // As in TrySeeds.
};

// Does what TrySeeds does, from those distances.
template <class T>
struct TryMeasured {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/wide.hpp";

  RowDistribution<T> distribution;
  View<const T> squares;
  bool is_first;

  void operator()(Group& group) const {
    const Spans spans = distribution.spans;
    for (const i64 span : group.tasks(spans.count())) {
      const i64 first = spans.first(span);
      for (const i64 slot : group.each(spans.size(span))) {
        const T square = squares[first + slot];
        distribution.closest[first + slot] =
            is_first ? square : min(square, T{distribution.closest[first + slot]});
      }
      for (i64 point = 1; point < squares.size() / spans.rows; ++point) {
        const Wide<T> mass = group.sum(own_mass(group, first, spans.size(span), point));
        if (group.rank() == 0) distribution.masses[(point - 1) * spans.count() + span] = mass;
      }
    }
  }

 private:
  // A double-word sum is slow, so it takes the rows a few at a time.
  SMALT_INLINE Wide<T> own_mass(const Group& group, i64 first, i64 count, i64 point) const {
    constexpr int kAtOnce = 16;
    Wide<T> mass{};
    for (const i64 base : Range<i64>(group.rank(), count, kAtOnce * group.size())) {
      T sum = 0;
      for (const i64 slot :
           Range<i64>(base, min(base + kAtOnce * group.size(), count), group.size())) {
        const i64 row = first + slot;
        sum += distribution.data.scaled_weight(row) *
               min(T{squares[point * distribution.spans.rows + row]}, T{distribution.closest[row]});
      }
      mass += sum;
    }
    return mass;
  }
};

}  // namespace smalt::kmeans
