// The CPU's filter for a codebook. It runs the assignment step's microkernels, but keeps every
// score.
#pragma once

#include <algorithm>

#include "backends/cpu/kmeans/scorers.hpp"
#include "kernels/kmeans/codebook/scores.hpp"

namespace smalt::cpu {

// A task is a panel of rows and one of `splits` ranges of the centres, so that a few rows can use
// every thread too. Scores are float32 whatever T is.
template <class T, class Scorer>
struct ScoreCentres {
  static constexpr const char* kVariant = Scorer::kVariant;
  static constexpr int kRows = Scorer::kRows;
  static constexpr int kBlock = kmeans::Scores::kPadding;  // Centres that are transposed together.

  Matrix rows;
  kmeans::Frame<T> frame;
  View<const float> centres;  // In the scorer's form.
  i64 blocks;
  i64 splits;
  kmeans::Scores scores;

  static constexpr i64 scratch_bytes(i64 columns) {
    return columns * kRows * i64{sizeof(float) + (is_same<T, float> ? 0 : sizeof(T))};
  }

  void operator()(Group& group) const {
    float* const panel = group.scratch<float>(rows.columns * kRows).data();
    T* const wide = group.scratch<T>(is_same<T, float> ? 0 : rows.columns * kRows).data();
    const kmeans::Spans panels{rows.rows, kRows};
    const kmeans::Spans ranges{blocks, ceil_div(blocks, splits)};
    for (const i64 task : group.tasks(panels.count() * ranges.count())) {
      const i64 first = panels.first(task / ranges.count());
      const auto count = static_cast<int>(panels.size(task / ranges.count()));
      const i64 range = task % ranges.count();
      pack(first, count, wide, panel);
      alignas(kVectorBytes) float norms[kRows];
      const Scorer scorer(panel, rows.columns, norms);
      for (int row = 0; range == 0 && row < count; ++row) {
        scores.roundings[first + row] = {norms[row], scores.bound.rounding * norms[row]};
      }
      for (const i64 block :
           Range(ranges.first(range), ranges.first(range) + ranges.size(range), i64{1})) {
        score_block(scorer, block, first, count);
      }
    }
  }

 private:
  SMALT_INLINE void pack(i64 first, int count, T* wide, float* panel) const {
    i32 listed[kRows];
    for (int lane = 0; lane < kRows; ++lane) listed[lane] = min(lane, count - 1);
    const Matrix own = rows.row_range(first, rows.rows - first);
    if constexpr (is_same<T, float>) {
      load_panel(own, listed, kRows, frame.origin.data(), frame.scale, panel);
    } else {
      load_panel(own, listed, kRows, frame.origin.data(), frame.scale, wide);
      for (i64 at = 0; at < rows.columns * kRows; ++at) panel[at] = static_cast<float>(wide[at]);
    }
  }

  // The microkernel lowers each slot's minimum, so slots that start at infinity end as the scores.
  SMALT_INLINE void score_block(const Scorer& scorer, i64 block, i64 first, int count) const {
    constexpr int kRuns = kBlock / Scorer::kCentres;
    const i64 run_size = Scorer::run_size(rows.columns);
    alignas(kVectorBytes) float slots[kBlock * kRows];
    alignas(kVectorBytes) float least[kRows];
    std::fill_n(slots, kBlock * kRows, infinity<float>());
    for (int run = 0; run < kRuns; ++run) {
      scorer.score(&centres[(block * kRuns + run) * run_size],
                   slots + run * Scorer::kCentres * kRows, least);
    }
    transpose(slots, kRows, kBlock, round_up(count, kmeans::Scores::kRowPadding),
              &scores.values[first * scores.pitch + block * kBlock], scores.pitch);
  }
};

}  // namespace smalt::cpu
