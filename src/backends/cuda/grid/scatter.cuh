// The gradient for a grid's table.
#pragma once

#include "backends/cuda/grid/lanes.cuh"

namespace smalt::cuda {

// From Hopper on, one vector atomic adds two or four floats.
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

// Adds to the table's gradient with vector atomics, whose number sets the speed. A set of lanes
// takes a run of consecutive rows, such as a ray's samples, and sums in registers for as long as a
// vertex stays a corner of their cell. A vertex's register is chosen by the parities of its
// coordinates, so it keeps its place when the rows pass into a neighbouring cell.
template <GridForm Form, bool LevelByLevel>
struct GridScatter {
  nn::GridPass given;

  SMALT_INLINE void operator()(Group& group) const {
    const nn::GridPass pass = in_form<Form>(given);
    const u32 blocks = pass.work.blocks();
    const u32 levels = pass.work.slices;
    const int index = LevelByLevel ? blockIdx.x / blocks : blockIdx.x % levels;
    const int block = LevelByLevel ? blockIdx.x % blocks : blockIdx.x / levels;
    const int first = block * pass.work.block_rows + Lane::set() * kScatteredRun;
    with_mixing(pass.levels[index], [&](const nn::GridLevel& level) {
      scatter(group, pass, level, index, first, min(kScatteredRun, pass.work.rows - first));
    });
  }

 private:
  using Lane = RowLane<Form>;
  using Real = typename Lane::Real;

  static SMALT_INLINE void scatter(const Group& group, const nn::GridPass& pass,
                                   const nn::GridLevel& level, int index, int first, int count) {
    float* table = pass.table_gradient.data() + Lane::part_of(level.first_entry) * Lane::kFeatures;
    u32 held_entries[Lane::kCorners] = {};
    float held[Lane::kCorners][Lane::kFeatures] = {};
    const auto flush = [&](int c, bool due) {
      u32 bits = 0;
      SMALT_UNROLL
      for (const float sum : held[c]) bits |= bit_cast<u32>(sum);
      if (!due || bits == 0) return;
      add_atomically<Lane::kFeatures>(table + u64{held_entries[c]} * Form.features, held[c]);
    };
#pragma unroll 1
    for (int row = first; row < first + count; ++row) {
      const typename Lane::Cell cell(pass, level, row);
      Real upstream[Lane::kFeatures];
      cell.read_gradient(Lane::part_of(index), row, upstream);
      SMALT_UNROLL
      for (const Real& each : upstream) pass.screen(group, nn::component(each, 0));
      int parities = 0;
      SMALT_UNROLL
      for (int d = 0; d < Form.dims; ++d) parities |= (cell.lower(d) & 1) << d;
      SMALT_UNROLL
      for (int c = 0; c < Lane::kCorners; ++c) {
        const int corner = Lane::corner(c) ^ parities;
        const u32 entry = cell.entry(corner) - level.first_entry;
        const bool moved = entry != held_entries[c];
        flush(c, moved);
        held_entries[c] = entry;
        const Real weight = cell.weight(corner);
        SMALT_UNROLL
        for (int f = 0; f < Lane::kFeatures; ++f) {
          held[c][f] = (moved ? 0 : held[c][f]) + nn::highest(weight * upstream[f]);
        }
      }
    }
    SMALT_UNROLL
    for (int c = 0; c < Lane::kCorners; ++c) flush(c, true);
  }
};

// Runs Kernel at the same time as the kernel before it in the stream, by programmatic dependent
// launch: it skips the griddepcontrol.wait with which every other kernel starts. The earlier kernel
// must have called admit_next_kernel(), and must touch none of the same results. The last block
// does wait, so that this kernel ends only after that one, and later kernels follow both.
template <class Kernel>
struct Alongside : Kernel {
  using StartsAtOnce = void;

  SMALT_INLINE void operator()(Group& group) const {
    __threadfence();  // Drops stale lines from this multiprocessor's L1 cache.
    Kernel::operator()(group);
    if (blockIdx.x == gridDim.x - 1) target::await_earlier_kernel();
  }
};

}  // namespace smalt::cuda
