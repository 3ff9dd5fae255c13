// The tensor-core filter for pooled seeding. No score is stored: the epilogue compares each with
// its row's threshold, and the few that pass become marks.
#pragma once

#include "backends/cuda/kmeans/mainloop.cuh"
#include "backends/cuda/kmeans/marking.cuh"
#include "backends/cuda/kmeans/warp.cuh"

namespace smalt::cuda {

// A persistent kernel, in which the whole pool is one tile of centres. See Mainloop.
template <int Columns, int Chunk, int Stages>
struct TensorMarks : MarkingArguments {
  SMALT_INLINE void operator()(Group& group) const {
    constexpr int kRowsPerTile = TensorArguments::kRowsPerTile;
    const HalfOperands operands{rows, candidates,
                                static_cast<int>(roundings.size() / kRowsPerTile)};
    Mainloop<Columns, kmeans::kMostCandidates, 1, Chunk, Stages> mainloop(group, operands);
    for (int tile = blockIdx.x; tile < operands.row_tiles; tile += gridDim.x) {
      // As in the accumulator, a lane has an upper row, and the lower one 8 further on.
      const i64 upper =
          i64{tile} * kRowsPerTile + threadIdx.x / 32 * TensorArguments::kRowsPerWarp + lane() / 4;
      const RowInputs inputs[2] = {inputs_of(upper), inputs_of(upper + 8)};
      Scores scores;
      mainloop.multiply_tiles(scores);
      SMALT_UNROLL
      for (int half = 0; half < 2; ++half) mark_row(upper + 8 * half, inputs[half], scores, half);
    }
  }

 private:
  using Scores = Accumulator<kmeans::kMostCandidates>;

  struct RowInputs {
    kmeans::Square closest;
    kmeans::RowRounding rounding;
  };

  SMALT_INLINE RowInputs inputs_of(i64 row) const {
    return {row < marking.closest.size() ? marking.closest[row] : kmeans::Square{}, roundings[row]};
  }

  // A lane holds a quarter of a row's scores: two of every eight.
  SMALT_INLINE void mark_row(i64 row, const RowInputs& inputs, const Scores& scores,
                             int half) const {
    constexpr int kRun = 16;
    const float limit = kmeans::mark_threshold(bound, inputs.closest, scale, marking.data.columns(),
                                               inputs.rounding.norm, inputs.rounding.residual);
    u64 passed = 0;
    SMALT_UNROLL
    for (int first = 0; first < kmeans::kMostCandidates / 4; first += kRun) {
      float run[kRun];
      SMALT_UNROLL
      for (int i = 0; i < kRun; ++i) run[i] = scores.value[(first + i) / 2 * 4 + 2 * half + i % 2];
      passed |= u64{slots_within(run, limit)} << first;
    }
    for (; passed != 0; passed &= passed - 1) {
      const int own = __ffsll(static_cast<long long>(passed)) - 1;
      const int candidate = own / 2 * 8 + lane() % 4 * 2 + own % 2;
      if (candidate >= marking.candidates.count) break;
      atomicOr(&marking.marks.words[marking.marks.at(candidate, row)], kmeans::Marks::bit(row));
    }
  }
};

}  // namespace smalt::cuda
