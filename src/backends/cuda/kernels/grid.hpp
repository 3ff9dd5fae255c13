// Interpolating grids, whose speed is set by the number of requests to the caches. Two adjacent
// lanes take the corners that differ in the first dimension: those mostly share a sector, and the
// hardware then merges their requests. A block takes `block_rows` rows of one level.
#pragma once

#include "backends/cuda/kernels/grid_form.hpp"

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

template <GridForm Form>
struct GridGather {
  static constexpr int kFeatures = Form.features;
  static constexpr int kCorners = 1 << (Form.dims - 1);
  using Cell = nn::GridCell<0, Form.dims, kFeatures>;

  nn::GridPass given;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const nn::GridPass pass = in_form<Form>(given);
    const u32 blocks = pass.work.blocks();
    const int index = blockIdx.x / blocks;
    const int first = blockIdx.x % blocks * pass.work.block_rows;
    const int end = min(first + pass.work.block_rows, pass.work.rows);
    with_mixing(pass.levels[index], [&](const nn::GridLevel& level) {
      for (int start = first; start < end; start += blockDim.x / 2) {
        const int row = start + threadIdx.x / 2;
        gather(pass, Cell(pass, level, min(row, end - 1)), row < end ? row : -1, index);
      }
    });
  }

 private:
  static SMALT_INLINE void gather(const nn::GridPass& pass, const Cell& cell, int row, int level) {
    const int side = threadIdx.x % 2;
    float values[kCorners][kFeatures];
    SMALT_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      cell.read(2 * c + side, values[c]);
    }
    float sums[kFeatures] = {};
    SMALT_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      const float weight = cell.weight(2 * c + side);
      SMALT_UNROLL
      for (int f = 0; f < kFeatures; ++f) sums[f] = fma(weight, values[c][f], sums[f]);
    }
    SMALT_UNROLL
    for (int f = 0; f < kFeatures; f += 2) {  // Each lane finishes every other feature.
      const float odd = sums[min(f + 1, kFeatures - 1)];
      const float total =
          (side == 0 ? sums[f] : odd) + __shfl_xor_sync(~0U, side == 0 ? odd : sums[f], 1);
      if (row >= 0 && f + side < kFeatures)
        pass.output.store(row, level * kFeatures + f + side, total);
    }
  }
};

// An entry's features go in one vector atomic. A lane takes consecutive rows, such as a ray's
// samples, and adds in registers while they stay in one cell.
template <GridForm Form, bool LevelByLevel>
struct GridScatter {
  using Cell = nn::GridCell<Form.order, Form.dims, Form.features>;
  static constexpr int kCorners = 1 << (Form.dims - 1);

  nn::GridPass given;

  SMALT_INLINE void operator()(Group& group) const {
    const nn::GridPass pass = in_form<Form>(given);
    const u32 blocks = pass.work.blocks();
    const u32 levels = pass.work.slices;
    const int index = LevelByLevel ? blockIdx.x / blocks : blockIdx.x % levels;
    const int block = LevelByLevel ? blockIdx.x % blocks : blockIdx.x / levels;
    with_mixing(pass.levels[index],
                [&](const nn::GridLevel& level) { scatter(group, pass, level, index, block); });
  }

 private:
  static SMALT_INLINE void scatter(const Group& group, const nn::GridPass& pass,
                                   const nn::GridLevel& level, int index, int block) {
    using nn::primal;
    const int run = pass.work.block_rows / (blockDim.x / 2);
    const int first = block * pass.work.block_rows + threadIdx.x / 2 * run;
    const int end = min(first + run, pass.work.rows);
    const int side = threadIdx.x % 2;

    u32 held_cell[Form.dims] = {};
    u32 held_entries[kCorners];
    float held[kCorners][Form.features];
    const auto flush = [&] {
      float* table = pass.table_gradient.data() + level.first_entry * Form.features;
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        add_atomically<Form.features>(table + u64{held_entries[c]} * Form.features, held[c]);
      }
    };
    for (int row = first; row < end; ++row) {
      const Cell cell(pass, level, row);
      nn::Jet<Form.order> upstream[Form.features];
      cell.read_gradient(index, row, upstream);
      SMALT_UNROLL
      for (const nn::Jet<Form.order>& each : upstream) pass.screen(group, primal(each));
      bool moved = row == first;
      SMALT_UNROLL
      for (int d = 0; d < Form.dims; ++d) {
        moved |= cell.lower(d) != held_cell[d];
        held_cell[d] = cell.lower(d);
      }
      if (moved && row > first) flush();
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        if (moved) held_entries[c] = cell.entry(2 * c + side) - level.first_entry;
        const nn::Jet<Form.order> weight = cell.weight(2 * c + side);
        SMALT_UNROLL
        for (int f = 0; f < Form.features; ++f) {
          held[c][f] = (moved ? 0 : held[c][f]) + nn::highest(weight * upstream[f]);
        }
      }
    }
    if (first < end) flush();
  }
};

// Starts without waiting for the kernel before it, which must have called admit_next_kernel() and
// must touch none of the same results. Its last block waits, so that later kernels follow both.
template <class Kernel>
struct Alongside : Kernel {
  using StartsAtOnce = void;

  SMALT_INLINE void operator()(Group& group) const {
    __threadfence();  // Drops what this multiprocessor's cache holds from before.
    Kernel::operator()(group);
    if (blockIdx.x == gridDim.x - 1) target::await_earlier_kernel();
  }
};

}  // namespace smalt::cuda
