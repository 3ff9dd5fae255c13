// The grid encoding: each row interpolates between the table entries at the corners of its cell, in
// every level. The speed is set by the number of requests to the caches. So two adjacent lanes
// share a row, and take the corners on either side of the first dimension: those mostly lie in one
// 32-byte sector, and the hardware then merges the two requests.
#pragma once

#include "backends/cuda/grid/form.cuh"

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

// Loads with a prefetch hint: a miss brings the whole 128-byte line to the L2 cache, not one
// sector.
template <int Count>
SMALT_INLINE void load_with_line(const float* from, float* values) {
#if __CUDA_ARCH__ >= 750
  if constexpr (Count == 2) {
    asm("ld.global.L2::128B.v2.f32 {%0, %1}, [%2];" : "=f"(values[0]), "=f"(values[1]) : "l"(from));
    return;
  } else if constexpr (Count % 4 == 0) {
    SMALT_UNROLL
    for (int i = 0; i < Count; i += 4) {
      asm("ld.global.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4];"
          : "=f"(values[i]), "=f"(values[i + 1]), "=f"(values[i + 2]), "=f"(values[i + 3])
          : "l"(from + i));
    }
    return;
  }
#endif
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = from[i];
}

// The forward pass. A block takes kGatheredRows rows of one level, and needs enough shared memory
// for their features.
template <GridForm Form>
struct GridGather {
  static constexpr int kFeatures = Form.features;
  static constexpr int kCorners = 1 << (Form.dims - 1);
  using Cell = nn::GridCell<0, Form.dims, kFeatures>;

  nn::GridPass given;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const nn::GridPass pass = in_form<Form>(given);
    const Task task = own_task(pass.work);
    const int index = task.level;
    const int first = task.block * kGatheredRows;
    const int count = min(kGatheredRows, pass.work.rows - first);
    const Matrix results =
        pass.output.plane[0].row_range(first, count).column_range(index * kFeatures, kFeatures);
    // A column-major result goes by way of shared memory, so that each store request writes a whole
    // line and not a sector.
    const bool staged = count == kGatheredRows && has_aligned_columns(results);
    const Matrix stage{target::shared_memory, count, kFeatures, 1, kGatheredRows, Form.output};
    with_mixing(pass.levels[index], [&](const nn::GridLevel& level) {
      const bool whole_lines = reads_every_line(level, pass.work.rows);
#pragma unroll 1
      for (int start = 0; start < kGatheredRows; start += kThreads / 2) {
        const int row = start + threadIdx.x / 2;
        gather(pass, Cell(pass, level, first + min(row, count - 1)), whole_lines,
               [&](int feature, float value) {
                 if (staged) return stage.store(row, feature, value);
                 if (row < count) results.store(row, feature, value);
               });
      }
    });
    if (staged) store_columns(results);
  }

 private:
  static constexpr int kThreads = kGatheredRows;
  static constexpr int kValueBytes = size_of(Form.output);

  struct Task {
    u32 level;
    u32 block;
  };

  // Blocks go level by level, so that a level stays in the cache. But the coarsest is served by the
  // L1 cache and would leave the L2 idle, so its blocks alternate with those of the finest.
  static SMALT_INLINE Task own_task(const nn::RowSlices& work) {
    const u32 blocks = work.blocks();
    if (work.slices == 1) return {0, blockIdx.x};
    if (blockIdx.x < 2 * blocks) return {blockIdx.x % 2 * (work.slices - 1), blockIdx.x / 2};
    return {blockIdx.x / blocks - 1, blockIdx.x % blocks};
  }

  static SMALT_INLINE bool has_aligned_columns(const Matrix& matrix) {
    return matrix.row_stride == 1 &&
           (reinterpret_cast<u64>(matrix.data) | matrix.column_stride * kValueBytes) % 16 == 0;
  }

  // Whether the batch is likely to read every line of the level, and the level is small enough to
  // stay in the L2 cache meanwhile. Then no prefetched sector is wasted.
  static SMALT_INLINE bool reads_every_line(const nn::GridLevel& level, int rows) {
    constexpr u32 kCachedEntries = (1U << 20) / kFeatures;
    return level.entries <= kCachedEntries && level.entries * kFeatures / (8 * kCorners) <= rows;
  }

  template <class Store>
  static SMALT_INLINE void gather(const nn::GridPass& pass, const Cell& cell, bool whole_lines,
                                  const Store& store) {
    const int side = threadIdx.x % 2;
    float values[kCorners][kFeatures];
    if (whole_lines) {
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        load_with_line<kFeatures>(pass.table.plane[0].data() + cell.entry(2 * c + side) * kFeatures,
                                  values[c]);
      }
    } else {
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) cell.read(2 * c + side, values[c]);
    }
    float accumulator[kFeatures] = {};
    SMALT_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      const float weight = cell.weight(2 * c + side);
      SMALT_UNROLL
      for (int f = 0; f < kFeatures; ++f)
        accumulator[f] = fma(weight, values[c][f], accumulator[f]);
    }
    SMALT_UNROLL
    for (int f = 0; f < kFeatures; f += 2) {  // Each lane finishes every other feature.
      const float odd = accumulator[min(f + 1, kFeatures - 1)];
      const float total = (side == 0 ? accumulator[f] : odd) +
                          __shfl_xor_sync(~0U, side == 0 ? odd : accumulator[f], 1);
      if (f + side < kFeatures) store(f + side, total);
    }
  }

  static SMALT_INLINE void store_columns(const Matrix& results) {
    constexpr u32 kWords = kGatheredRows * kValueBytes / 16;  // Of a column.
    __syncthreads();
#pragma unroll 1
    for (u32 word = threadIdx.x; word < kFeatures * kWords; word += kThreads) {
      static_cast<uint4*>(results.column_range(word / kWords, 1).data)[word % kWords] =
          reinterpret_cast<const uint4*>(target::shared_memory)[word];
    }
  }
};

// Adds to the gradient with respect to the inputs. A pair of lanes takes all of a row's levels, so
// it needs no atomics, and the order of the sum is fixed.
template <GridForm Form>
struct GridSlopes {
  using Cell = nn::GridCell<Form.order, Form.dims, Form.features>;

  nn::GridPass given;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const nn::GridPass pass = in_form<Form>(given);
    const int own = blockIdx.x * (blockDim.x / 2) + threadIdx.x / 2;
    const int row = min(own, pass.work.rows - 1);
    const int side = threadIdx.x % 2;
    float totals[Form.dims] = {};
#pragma unroll 1
    for (int index = 0; index < pass.work.slices; ++index) {
      with_mixing(pass.levels[index], [&](const nn::GridLevel& level) {
        const Cell cell(pass, level, row);
        nn::Jet<Form.order> upstream[Form.features];
        cell.read_gradient(index, row, upstream);
        SMALT_UNROLL
        for (int lower = 0; lower < 1 << Form.dims; lower += 2) {
          cell.add_slopes(lower + side, upstream, totals);
        }
      });
    }
    SMALT_UNROLL
    for (int d = 0; d < Form.dims; ++d) {
      const float total = totals[d] + __shfl_xor_sync(~0U, totals[d], 1);
      if (own != row || side != d % 2) continue;
      pass.input_gradient.store(row, d, pass.input_gradient.load(row, d) + total);
    }
  }
};

// Adds to the table's gradient, with one vector atomic for an entry's features. A pair of lanes
// takes consecutive rows, such as a ray's samples. While those stay in one cell it adds them up in
// registers, and it issues the atomics only when they leave it.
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
