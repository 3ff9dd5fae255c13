// A grid's table gradient, with as few atomic requests to the L2 cache as possible:
// - an entry's features go in one vector atomic;
// - two adjacent lanes take the corners that differ in the first dimension, which mostly share a
//   sector, so that the hardware merges them;
// - a lane takes consecutive rows, such as a ray's samples, and adds in registers while they stay
//   in one cell.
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

// A block takes `block_rows` rows of one level. For interpolating grids only.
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
