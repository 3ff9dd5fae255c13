// TrySeeds for wide rows, in two kernels. The first stores every distance, which takes little
// memory beside such rows. It can then divide even a few rows among all the threads, and DrawSeeds
// need not measure them again.
#pragma once

#include "kernels/kmeans/seeding/rounds.hpp"

namespace smalt::kmeans {

// The arguments of a back end's kernel that sets `squares` to the scaled squared distances.
template <class T>
struct MeasureTrials {
  static constexpr int kFewestColumns = 48;
  static constexpr int kMostPoints = 2 * kPointsPerBatch;
  static constexpr int kRowsPerTask = 16;

  Data<T> data;
  Points<T> points;
  View<T> squares;  // [point][row]
  Tasks tasks;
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
      for (i64 point = 0; point < squares.size() / spans.rows; ++point) {
        Wide<T> mass{};
        for (const i64 slot : group.each(spans.size(span))) {
          const i64 row = spans.first(span) + slot;
          T square = squares[point * spans.rows + row];
          if (point > 0 || !is_first) square = min(square, T{distribution.closest[row]});
          if (point == 0) distribution.closest[row] = square;
          if (point > 0) mass += distribution.mass(row, square);
        }
        if (point == 0) continue;
        mass = group.sum(mass);
        if (group.rank() == 0) distribution.masses[(point - 1) * spans.count() + span] = mass;
      }
    }
  }
};

}  // namespace smalt::kmeans
