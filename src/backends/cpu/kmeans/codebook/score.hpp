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
  View<const i32> listed;  // If present, only these rows are scored. They are in ascending order.

  constexpr kmeans::Spans panels() const {
    return {listed.empty() ? rows.rows : listed.size(), kRows};
  }

  void operator()(Group& group) const {
    Rows panel(group, filter, frame, rows.columns);
    const kmeans::Spans panels = this->panels();
    const kmeans::Spans ranges{blocks, ceil_div(blocks, splits)};
    for (const i64 task : group.tasks(panels.count() * ranges.count())) {
      const i64 first = panels.first(task / ranges.count());
      const auto count = static_cast<int>(panels.size(task / ranges.count()));
      const i64 range = task % ranges.count();
      i32 own[kRows];
      for (int lane = 0; lane < kRows; ++lane) {
        const i64 place = first + min(lane, count - 1);
        own[lane] = listed.empty() ? static_cast<i32>(place) : listed[place];
      }
      panel.load(rows, +own, count);
      for (int row = 0; range == 0 && row < count; ++row) {
        scores.roundings[own[row]] = {panel.norms()[row], panel.residuals()[row]};
      }
      for (const i64 block :
           Range(ranges.first(range), ranges.first(range) + ranges.size(range), i64{1})) {
        score_block(panel, block, own, count);
      }
    }
  }

 private:
  // The microkernel lowers each slot's minimum, so slots that start at infinity end as the scores.
  SMALT_INLINE void score_block(Rows& panel, i64 block, const i32* own, int count) const {
    constexpr int kRuns = kBlock / Rows::kCentres;
    alignas(kVectorBytes) float slots[kBlock * kRows];
    alignas(kVectorBytes) float least[kRows];
    std::fill_n(slots, kBlock * kRows, infinity<float>());
    for (int run = 0; run < kRuns; ++run)
      panel.score(block * kRuns + run, slots + run * Rows::kCentres * kRows, least);
    const auto place = [&](int row) {
      return &scores.values[own[row] * scores.pitch + block * kBlock];
    };
    alignas(kVectorBytes) float by_row[kRows * kBlock];
    transpose(slots, kRows, kBlock, round_up(count, kmeans::Scores::kRowPadding),
              listed.empty() ? place(0) : by_row, listed.empty() ? scores.pitch : kBlock);
    for (int row = 0; row < (listed.empty() ? 0 : count); ++row)
      std::memcpy(place(row), by_row + row * kBlock, kBlock * sizeof(float));
  }
};

}  // namespace smalt::cpu
