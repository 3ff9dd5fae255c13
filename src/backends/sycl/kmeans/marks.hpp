// The filter of pooled seeding, on tiles. The few scores that pass their row's threshold become
// marks.
#pragma once

#include "backends/sycl/kmeans/scores.hpp"
#include "kernels/kmeans/seeding/marks.hpp"

namespace smalt::intel {

struct MarkingArguments {
  kmeans::Marking marking;  // Its marks are zero at first.
  HalfOperands operands;
  kmeans::FilterBound<float> bound;
  float scale;  // The frame's.
};

template <class Unit>
struct TileMarks : MarkingArguments, TileKernel<Unit> {
  void operator()(Group& group) const {
    for (const i64 tile : group.tasks(operands.tiles())) {
      const i64 row = tile * HalfOperands::kRows + group.rank();
      const kmeans::RowRounding rounding = operands.roundings[row];
      const kmeans::Square closest =
          row < marking.closest.size() ? marking.closest[row] : kmeans::Square{};
      const float limit = kmeans::mark_threshold(bound, closest, scale, marking.data.columns(),
                                                 rounding.norm, rounding.residual);
      operands.for_runs<Unit>(group, tile, [&](int first, const float* scores) {
        for (int i = 0; i < min(kStrip, operands.clusters - first); ++i) {
          if (scores[i] > limit) continue;
          group.atomic_add(marking.marks.words, marking.marks.at(first + i, row),
                           kmeans::Marks::bit(row));
        }
      });
    }
  }
};

}  // namespace smalt::intel
