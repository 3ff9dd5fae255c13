// The tensor-core filter for a codebook: a float16 GEMM that stores every score.
//
// With up to a few hundred columns, storing the scores takes longer than making them. So there is
// no pipeline in shared memory. The copies are laid out as mma.sync's fragments, and each warp
// loads its own from the L1 cache, which it shares with the neighbours that need the same.
#pragma once

#define SMALT_MMA_SYNC

#include "backends/cuda/kmeans/codebook/arguments.cuh"
#include "backends/cuda/kmeans/warp.cuh"
#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

// [point / 8][block][point % 8]. A warp's one load then brings eight points' next four blocks, with
// a point in each quad of lanes. That feeds two instructions with the columns in another order than
// theirs, which is the same for both operands and so changes no product.
//
// Centres are also shuffled within each 16, so that a lane's results are four neighbouring scores.
template <bool OfCentres>
struct FragmentLayout {
  static SMALT_INLINE i64 block(i64 point, int block, int blocks) {
    if (OfCentres) point = (point & ~14) | (point & 2) << 2 | (point & 12) >> 1;
    return (point / 8 * blocks + block) * 8 + point % 8;
  }
};

// Each warp makes a square tile of `Tile` rows and centres.
template <int Tile>
struct ScoreTiles : ScoreArguments {
  SMALT_INLINE void operator()(Group& /*group*/) const {
    // Consecutive blocks sweep the shorter side, whose copies therefore stay in the L2 cache.
    const u32 down = ceil_div(row_count, 2 * Tile);
    const u32 across = ceil_div(centre_count, 2 * Tile);
    const u32 block_row = down < across ? blockIdx.x % down : blockIdx.x / across;
    const u32 block_column = down < across ? blockIdx.x / down : blockIdx.x % across;
    const int top = (2 * block_row + threadIdx.x / 64) * Tile;
    const int left = (2 * block_column + threadIdx.x / 32 % 2) * Tile;
    if (top >= row_count || left >= centre_count) return;
    const int quad = lane() / 4;
    const int part = lane() % 4;

    // Main loop. K is a multiple of 16, so the last step may lack two of its blocks.
    float accumulator[Tile / 16][Tile / 8][4] = {};
    const auto* a =
        reinterpret_cast<const uint4*>(rows.data()) + i64{top} * blocks + part * 8 + quad;
    const auto* b =
        reinterpret_cast<const uint4*>(centres.data()) + i64{left} * blocks + part * 8 + quad;
    constexpr int kUnrolled = Tile == kLargestTile ? 1 : 4;
#pragma unroll kUnrolled
    for (int step = 0; step < blocks / 4; ++step, a += 32, b += 32)
      multiply(a, b, true, accumulator);
    if (blocks % 4 != 0) multiply(a, b, part < 2, accumulator);

    // Epilogue: a quad stores 64 bytes of a row.
    SMALT_UNROLL
    for (int i = 0; i < Tile / 8; ++i) {
      const int row = top + 8 * i + quad;
      SMALT_UNROLL
      for (int j = 0; j < Tile / 16; ++j) {
        if (row >= row_count || left + 16 * j >= centre_count) continue;
        const float* low = accumulator[i / 2][2 * j] + i % 2 * 2;
        const float* high = accumulator[i / 2][2 * j + 1] + i % 2 * 2;
        *reinterpret_cast<float4*>(scores.data() + row * pitch + left + 16 * j + 4 * part) =
            make_float4(low[0], low[1], high[0], high[1]);
      }
    }
  }

 private:
  // One step of 32 along K. A lane that has no block in it gives zeros.
  SMALT_INLINE void multiply(const uint4* a, const uint4* b, bool has_block,
                             float (&accumulator)[Tile / 16][Tile / 8][4]) const {
    uint4 left[Tile / 8];
    uint4 right[Tile / 8];
    SMALT_UNROLL
    for (int i = 0; i < Tile / 8; ++i) {
      left[i] = has_block ? __ldca(a + i * 8 * blocks) : uint4{};
      right[i] = has_block ? __ldca(b + i * 8 * blocks) : uint4{};
    }
    SMALT_UNROLL
    for (int i = 0; i < Tile / 16; ++i) {
      const uint4 upper = left[2 * i];
      const uint4 lower = left[2 * i + 1];
      const u32 fragments[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                   {upper.z, lower.z, upper.w, lower.w}};
      SMALT_UNROLL
      for (int half = 0; half < 2; ++half) {
        SMALT_UNROLL
        for (int j = 0; j < Tile / 8; ++j) {
          const u32 pairs[4] = {right[j].x, right[j].y, right[j].z, right[j].w};
          mma_m16n8k16<Half>(accumulator[i][j], fragments[half], pairs + 2 * half);
        }
      }
    }
  }
};

}  // namespace smalt::cuda
