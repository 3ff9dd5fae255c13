// The CPU's filter for pooled seeding. It scores a panel of rows against the candidates with the
// search's microkernels, and marks the scores that are within each row's threshold.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "backends/cpu/kmeans/filter.hpp"
#include "kernels/kmeans/seeding/marks.hpp"

namespace smalt::cpu {

// A bit for each lane in which `a` is below `b`.
SMALT_INLINE u64 lanes_below(Vector<float> a, Vector<float> b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
#elif defined(__AVX2__)
  return static_cast<u32>(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ)));
#else
  u64 bits = 0;
  for (int lane = 0; lane < kLanes<float>; ++lane) bits |= u64{a[lane] < b[lane]} << lane;
  return bits;
#endif
}

struct ScoreAndMark {
  using Rows = Panel<float, float>;
  static constexpr int kVectors = ScorerShape<float>::kVectors;
  static constexpr int kRows = Rows::kRows;
  static constexpr int kCentres = Rows::kCentres;
  static constexpr int kRowsPerWord = kmeans::Marks::kRowsPerWord;
  // Whole panels and whole words of marks, so that no two threads write to one word.
  static constexpr int kRowsPerTask = 3 * kRowsPerWord;
  static_assert(kRowsPerTask % kRows == 0);

  kmeans::Marking marking;
  kmeans::Frame<float> frame;
  Filter<float> filter;  // Of the candidates.

  void operator()(Group& group) const {
    const Matrix& rows = marking.data.rows;
    const kmeans::Spans shares{rows.rows,
                               round_up(ceil_div(rows.rows, group.count()), kRowsPerTask)};
    if (group.index() >= shares.count()) return;
    const i64 begin = shares.first(group.index());
    const i64 end = begin + shares.size(group.index());
    Rows panel(group, filter, frame, rows.columns);
    for (i64 first = begin; first < end; first += kStagedRows) {
      const auto count = static_cast<int>(std::min<i64>(kStagedRows, end - first));
      Staged staged[kmeans::kMostCandidates];
      std::fill_n(staged, round_up(marking.candidates.count, kCentres), Staged{});
      for (int slot = 0; slot < count; slot += kRows)
        mark_panel(first, slot, min(kRows, count - slot), panel, staged);
      for (int candidate = 0; candidate < marking.candidates.count; ++candidate) {
        std::copy_n(staged[candidate].begin(), ceil_div(count, kRowsPerWord),
                    &marking.marks.words[marking.marks.at(candidate, first)]);
      }
    }
  }

 private:
  // One candidate's marks lie far from the next one's, so a few panels' are gathered here first.
  // The last word is spare.
  static constexpr int kStagedRows = 4 * kRowsPerTask;
  using Staged = std::array<u32, kStagedRows / kRowsPerWord + 1>;

  void mark_panel(i64 first_staged, int first_slot, int count, Rows& panel, Staged* staged) const {
    const i64 first = first_staged + first_slot;
    const Matrix& rows = marking.data.rows;
    panel.load(rows, first, count);
    const float* const norms = panel.norms();
    const kmeans::FilterBound<float> bound = filter.bound;
    kmeans::Square closest[kRows] = {};
    std::copy_n(&marking.closest[first], count, closest);
    alignas(kVectorBytes) float limits[kRows];
    SMALT_VECTORISE
    for (int lane = 0; lane < kRows; ++lane) {
      limits[lane] =
          kmeans::mark_threshold(bound, closest[lane], frame.scale, marking.data.columns(),
                                 norms[lane], panel.residuals()[lane]);
    }
    // A row without a threshold may score NaN, which no comparison would mark.
    const u64 unfiltered =
        below([](int /*v*/) { return broadcast(std::numeric_limits<float>::max()); }, limits);

    // The scorer lowers running minima. They are infinite before each run, and so become its
    // scores.
    alignas(kVectorBytes) float scores[kCentres * kRows];
    alignas(kVectorBytes) float least[kRows];
    std::ranges::fill(scores, infinity<float>());
    const RowPrefetcher prefetch(rows);
    const int runs = ceil_div(marking.candidates.count, kCentres);
    i64 ahead = first + kRows;
    for (int run = 0; run < runs; ++run) {
      for (; ahead < min(first + kRows + (run + 1) * kRows / runs, rows.rows); ++ahead)
        prefetch(ahead);
      panel.score(run, scores, least);
      SMALT_UNROLL
      for (int slot = 0; slot < kCentres; ++slot) {
        float* const own = scores + slot * kRows;
        const u64 bits = below([&](int v) { return load(own + v * kLanes<float>); }, limits);
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v)
          store<float>(own + v * kLanes<float>, broadcast(infinity<float>()));
        const u64 shifted = (bits | unfiltered) << first_slot % kRowsPerWord;
        u32* const words = &staged[run * kCentres + slot][first_slot / kRowsPerWord];
        words[0] |= static_cast<u32>(shifted);
        words[1] |= static_cast<u32>(shifted >> kRowsPerWord);
      }
    }
  }

  // A bit for each row whose value is below its limit.
  static SMALT_INLINE u64 below(const auto& values, const float* limits) {
    u64 bits = 0;
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      bits |= lanes_below(values(v), load(limits + v * kLanes<float>)) << v * kLanes<float>;
    return bits;
  }
};

}  // namespace smalt::cpu
