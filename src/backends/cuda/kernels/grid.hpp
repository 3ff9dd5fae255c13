// Interpolating grids, whose speed is set by the number of requests to the caches. Two adjacent
// lanes take the corners that differ in the first dimension: those mostly share a sector, and the
// hardware then merges their requests. A block takes `block_rows` rows of one level.
#pragma once

#include "kernels/nn/grid_cell.hpp"

namespace smalt::cuda {

template <int Count>
SMALT_INLINE void add_atomically(float* to, const float* terms) {
#if __CUDA_ARCH__ >= 900 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ >= 1)
  if constexpr (Count == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(terms[0]), "f"(terms[1]));
    return;
  } else if constexpr (Count % 4 == 0) {
    SMALT_UNROLL
    for (int i = 0; i < Count; i += 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i), "f"(terms[i]),
                   "f"(terms[i + 1]), "f"(terms[i + 2]), "f"(terms[i + 3]));
    }
    return;
  }
#endif
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) atomicAdd(to + i, terms[i]);
}

template <int Dims, int Features>
struct GridGather {
  nn::GridPass pass;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const u32 blocks = pass.work.blocks();
    const int index = blockIdx.x / blocks;
    const nn::GridLevel level = pass.levels[index];
    const int side = threadIdx.x % 2;
    const int first = blockIdx.x % blocks * pass.work.block_rows;
    const int end = min(first + pass.work.block_rows, pass.work.rows);
    for (int start = first; start < end; start += blockDim.x / 2) {
      const int row = start + threadIdx.x / 2;
      const nn::GridCell<0, Dims, Features> cell(pass, level, min(row, end - 1));
      float sums[Features] = {};
      SMALT_UNROLL
      for (int c = 0; c < 1 << (Dims - 1); ++c) {
        float values[Features];
        cell.read(2 * c + side, values);
        const float weight = cell.weight(2 * c + side);
        SMALT_UNROLL
        for (int f = 0; f < Features; ++f) sums[f] = fma(weight, values[f], sums[f]);
      }
      SMALT_UNROLL
      for (int f = 0; f < Features; f += 2) {  // Each lane finishes every other feature.
        const float odd = sums[min(f + 1, Features - 1)];
        const float total =
            (side == 0 ? sums[f] : odd) + __shfl_xor_sync(~0U, side == 0 ? odd : sums[f], 1);
        if (row < end && f + side < Features)
          pass.output.store(row, index * Features + f + side, total);
      }
    }
  }
};

// An entry's features go in one vector atomic. A lane takes consecutive rows, such as a ray's
// samples, and adds in registers while they stay in one cell.
template <int Order, int Dims, int Features, bool LevelByLevel>
struct GridScatter {
  using Cell = nn::GridCell<Order, Dims, Features>;
  static constexpr int kCorners = 1 << (Dims - 1);

  nn::GridPass pass;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const u32 blocks = pass.work.blocks();
    const u32 levels = pass.work.slices;
    const int index = LevelByLevel ? blockIdx.x / blocks : blockIdx.x % levels;
    const int block = LevelByLevel ? blockIdx.x % blocks : blockIdx.x / levels;
    const nn::GridLevel level = pass.levels[index];
    const int run = pass.work.block_rows / (blockDim.x / 2);
    const int first = block * pass.work.block_rows + threadIdx.x / 2 * run;
    const int end = min(first + run, pass.work.rows);
    const int side = threadIdx.x % 2;

    u32 held_cell[Dims];
    u32 held_entries[kCorners];
    float held[kCorners][Features];
    const auto flush = [&] {
      float* table = pass.table_gradient.data() + level.first_entry * Features;
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        add_atomically<Features>(table + u64{held_entries[c]} * Features, held[c]);
      }
    };
    for (int row = first; row < end; ++row) {
      const Cell cell(pass, level, row);
      nn::Jet<Order> upstream[Features];
      cell.read_gradient(index, row, upstream);
      bool moved = row == first;
      SMALT_UNROLL
      for (int d = 0; d < Dims; ++d) {
        moved |= cell.lower(d) != held_cell[d];
        held_cell[d] = cell.lower(d);
      }
      if (moved && row > first) flush();
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        if (moved) held_entries[c] = cell.entry(2 * c + side) - level.first_entry;
        const nn::Jet<Order> weight = cell.weight(2 * c + side);
        SMALT_UNROLL
        for (int f = 0; f < Features; ++f) {
          held[c][f] = (moved ? 0 : held[c][f]) + nn::highest(weight * upstream[f]);
        }
      }
    }
    if (first < end) flush();
  }
};

}  // namespace smalt::cuda
