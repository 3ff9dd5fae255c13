// The CPU's filter for a codebook. It runs the assignment step's microkernels, but keeps every
// score.
#pragma once

#include <algorithm>

#include "backends/cpu/kmeans/filter.hpp"
#include "kernels/kmeans/codebook/scores.hpp"

namespace smalt::cpu {

// A task is a panel of rows and one of `splits` ranges of the centres, so that a few rows can use
// every thread too. Scores are float32 whatever T is.
template <class T>
struct ScoreCentres {
  using Rows = Panel<T, float>;
  static constexpr int kRows = Rows::kRows;
  static constexpr int kBlock = kmeans::Scores::kPadding;  // Centres that are transposed together.

  Matrix rows;
  kmeans::Frame<T> frame;
  Filter<float> filter;
  i64 blocks;
  i64 splits;
  kmeans::Scores scores;

  void operator()(Group& group) const {
    Rows panel(group, filter, frame, rows.columns);
    const kmeans::Spans panels{rows.rows, kRows};
    const kmeans::Spans ranges{blocks, ceil_div(blocks, splits)};
    for (const i64 task : group.tasks(panels.count() * ranges.count())) {
      const i64 first = panels.first(task / ranges.count());
      const auto count = static_cast<int>(panels.size(task / ranges.count()));
      const i64 range = task % ranges.count();
      panel.load(rows, first, count);
      for (int row = 0; range == 0 && row < count; ++row) {
        scores.roundings[first + row] = {panel.norms()[row], panel.residuals()[row]};
      }
      for (const i64 block :
           Range(ranges.first(range), ranges.first(range) + ranges.size(range), i64{1})) {
        score_block(panel, block, first, count);
      }
    }
  }

 private:
  // The microkernel lowers each slot's minimum, so slots that start at infinity end as the scores.
  SMALT_INLINE void score_block(Rows& panel, i64 block, i64 first, int count) const {
    constexpr int kRuns = kBlock / Rows::kCentres;
    alignas(kVectorBytes) float slots[kBlock * kRows];
    alignas(kVectorBytes) float least[kRows];
    std::fill_n(slots, kBlock * kRows, infinity<float>());
    for (int run = 0; run < kRuns; ++run)
      panel.score(block * kRuns + run, slots + run * Rows::kCentres * kRows, least);
    transpose(slots, kRows, kBlock, round_up(count, kmeans::Scores::kRowPadding),
              &scores.values[first * scores.pitch + block * kBlock], scores.pitch);
  }
};

}  // namespace smalt::cpu
