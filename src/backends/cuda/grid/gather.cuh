// The grid's kernels that read the table: its features, and the gradient for its inputs.
#pragma once

#include "backends/cuda/grid/lanes.cuh"

namespace smalt::cuda {

// Loads with a prefetch hint: a miss brings the whole 128-byte line to the L2 cache, not one
// sector.
template <int Count>
SMALT_INLINE void load_with_line(const float* from, float* values) {
#if __CUDA_ARCH__ >= 750
  if constexpr (Count == 2) {
    asm("ld.global.L2::128B.v2.f32 {%0, %1}, [%2];" : "=f"(values[0]), "=f"(values[1]) : "l"(from));
    return;
  } else if constexpr (Count == 4) {
    asm("ld.global.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4];"
        : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
        : "l"(from));
    return;
  }
#endif
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = from[i];
}

// The forward pass. A block takes kGatheredRows rows of `levels_together` levels. Results go by way
// of shared memory where stores would otherwise write parts of sectors or lines.
template <GridForm Form, int LevelsTogether>
struct GridGather {
  nn::GridPass given;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const nn::GridPass pass = in_form<Form>(given);
    const Task task = own_task(pass.work);
    const int first = task.block * kGatheredRows;
    const int count = min(kGatheredRows, pass.work.rows - first);
    const int first_level = task.levels * kLevels;
    const int levels = kLevels == 1 ? 1 : min(kLevels, pass.work.slices - first_level);
    const int first_column = first_level * Form.features;
    const nn::Planes results =
        pass.output.row_range(first, count).column_range(first_column, levels * Form.features);
    const bool whole_columns =
        !kByRow && Form.order == 0 && count == kGatheredRows && is_aligned(results.plane[0]);
    const auto store = [&](int plane, int row, int column, float value) {
      if (plane == 0 && row < count) pass.keep_overflow(first + row, first_column + column, value);
      if (kByRow) return staged_rows(plane).store(row, column, value);
      if (whole_columns) return staged_columns().store(row, column, value);
      if (row < count) results.plane[plane].store(row, column, value);
    };
#pragma unroll 1
    for (int index = 0; index < levels; ++index) {
      with_mixing(pass.levels[first_level + index], [&](const nn::GridLevel& level) {
        const bool whole_lines = reads_every_line(level, pass.work.rows);
#pragma unroll 1
        for (int start = 0; start < kGatheredRows; start += kThreads / Lane::kLanes) {
          const int row = start + Lane::set();
          gather(pass, Cell(pass, level, first + min(row, count - 1)), whole_lines,
                 [&](int plane, int feature, float value) {
                   store(plane, row, Lane::part_of(index) * kFeatures + feature, value);
                 });
        }
      });
    }
    if (kByRow) store_rows(results, count, levels * Form.features);
    if (whole_columns) store_columns(results.plane[0]);
  }

 private:
  using Lane = RowLane<Form>;
  using Real = typename Lane::Real;
  using Cell = typename Lane::Cell;
  static constexpr int kFeatures = Lane::kFeatures;
  static constexpr int kCorners = Lane::kCorners;
  static constexpr bool kByRow = LevelsTogether > 0;
  static constexpr int kLevels = kByRow ? LevelsTogether : 1;
  static constexpr int kColumns = kLevels * Form.features;
  static constexpr int kThreads = kGridBlockSize;
  static constexpr int kValueBytes = size_of(Form.output.values);

  struct Task {
    u32 levels;  // Which run of kLevels.
    u32 block;
  };

  // Blocks go level by level, so that a level stays in the cache. But the coarsest is served by the
  // L1 cache and would leave the L2 idle, so its blocks alternate with those of the finest.
  static SMALT_INLINE Task own_task(const nn::RowSlices& work) {
    const u32 blocks = work.blocks();
    const u32 runs = ceil_div(work.slices, kLevels);
    if (runs == 1) return {0, blockIdx.x};
    if (blockIdx.x < 2 * blocks) return {blockIdx.x % 2 * (runs - 1), blockIdx.x / 2};
    return {blockIdx.x / blocks - 1, blockIdx.x % blocks};
  }

  // Whether the batch is likely to read every line of the level, and the level is small enough to
  // stay in the L2 cache meanwhile. Then no prefetched sector is wasted.
  static SMALT_INLINE bool reads_every_line(const nn::GridLevel& level, int rows) {
    constexpr u32 kCachedEntries = (1U << 20) / Form.features;
    return !Form.table_varies && level.entries <= kCachedEntries &&
           level.entries * Form.features / (8 * kCorners) <= rows;
  }

  template <class Store>
  static SMALT_INLINE void gather(const nn::GridPass& pass, const Cell& cell, bool whole_lines,
                                  const Store& store) {
    const auto entry = [&](int c) { return Lane::part_of(cell.entry(Lane::corner(c))); };
    Real values[kCorners][kFeatures];
    if (whole_lines) {
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        float loaded[kFeatures];
        load_with_line<kFeatures>(pass.table.plane[0].data() + entry(c) * kFeatures, loaded);
        SMALT_UNROLL
        for (int f = 0; f < kFeatures; ++f) values[c][f] = Real(loaded[f]);
      }
    } else {
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c) cell.read(entry(c), values[c]);
    }
    Real accumulator[kFeatures] = {};
    SMALT_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      const Real weight = cell.weight(Lane::corner(c));
      SMALT_UNROLL
      for (int f = 0; f < kFeatures; ++f) add_product(accumulator[f], weight, values[c][f]);
    }
    const int side = Lane::side();
    SMALT_UNROLL
    for (int s = 0; s < 1 << Form.order; ++s) {
      SMALT_UNROLL
      for (int f = 0; f < kFeatures && has_plane<Form.output>(s); f += 2) {
        // Each lane finishes every other feature.
        const float even = nn::component(accumulator[f], s);
        const float odd = nn::component(accumulator[min(f + 1, kFeatures - 1)], s);
        const float total =
            (side == 0 ? even : odd) + __shfl_xor_sync(~0U, side == 0 ? odd : even, 1);
        if (f + side < kFeatures) store(s, f + side, total);
      }
    }
  }

  static SMALT_INLINE void add_product(float& sum, float weight, float value) {
    sum = fma(weight, value, sum);
  }
  template <class Part>
  static SMALT_INLINE void add_product(nn::Dual<Part>& sum, nn::Dual<Part> weight,
                                       nn::Dual<Part> value) {
    add_product(sum.value, weight.value, value.value);
    add_product(sum.slope, weight.slope, value.value);
    if (Form.table_varies) add_product(sum.slope, weight.value, value.slope);
  }

  // Each plane that is present has kColumns + 1 floats for a row, which spreads rows over the
  // banks.
  static SMALT_INLINE Matrix staged_rows(int plane) {
    const int earlier = __popc(Form.output.present & ((1 << plane) - 1));
    float* all = reinterpret_cast<float*>(target::shared_memory);
    return Matrix::row_major(all + earlier * kGatheredRows * (kColumns + 1), kGatheredRows,
                             kColumns + 1);
  }

  static SMALT_INLINE void store_rows(const nn::Planes& results, int rows, int columns) {
    __syncthreads();
    const int column = threadIdx.x % kColumns;
    SMALT_UNROLL
    for (int s = 0; s < 1 << Form.order; ++s) {
      if (!has_plane<Form.output>(s) || column >= columns) continue;
#pragma unroll 4
      for (int row = threadIdx.x / kColumns; row < rows; row += kThreads / kColumns) {
        results.plane[s].store(row, column, staged_rows(s).load(row, column));
      }
    }
  }

  static SMALT_INLINE bool is_aligned(const Matrix& columns) {
    return columns.row_stride == 1 &&
           (reinterpret_cast<u64>(columns.data) | columns.column_stride * kValueBytes) % 16 == 0;
  }

  static SMALT_INLINE Matrix staged_columns() {
    return {target::shared_memory, kGatheredRows, kColumns, 1, kGatheredRows, Form.output.values};
  }

  static SMALT_INLINE void store_columns(const Matrix& results) {
    constexpr u32 kWords = kGatheredRows * kValueBytes / 16;  // Of a column.
    __syncthreads();
#pragma unroll 1
    for (u32 word = threadIdx.x; word < kColumns * kWords; word += kThreads) {
      static_cast<uint4*>(results.column_range(word / kWords, 1).data)[word % kWords] =
          reinterpret_cast<const uint4*>(target::shared_memory)[word];
    }
  }
};

// Adds to the gradient with respect to the inputs. One set of lanes takes all of a row's levels, so
// it needs no atomics, and the order of the sum is fixed.
template <GridForm Form>
struct GridSlopes {
  nn::GridPass given;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const nn::GridPass pass = in_form<Form>(given);
    const int own = blockIdx.x * (blockDim.x / Lane::kLanes) + Lane::set();
    const int row = min(own, pass.work.rows - 1);
    const auto finishes = [&](int d) {
      return own == row && threadIdx.x % Lane::kLanes == d % Lane::kLanes;
    };
    float gradient[Form.dims];
    SMALT_UNROLL
    for (int d = 0; d < Form.dims; ++d)
      gradient[d] = finishes(d) ? pass.input_gradient.load(row, d) : 0;
#pragma unroll 1
    for (int first = 0; first < pass.work.slices; first += kLevelsSummed) {
      float totals[Form.dims] = {};
#pragma unroll 1
      for (int index = first; index < min(first + kLevelsSummed, pass.work.slices); ++index) {
        add_level(pass, index, row, totals);
      }
      SMALT_UNROLL
      for (int d = 0; d < Form.dims; ++d) {
        SMALT_UNROLL
        for (int distance = 1; distance < Lane::kLanes; distance *= 2) {
          totals[d] += __shfl_xor_sync(~0U, totals[d], distance);
        }
        gradient[d] += totals[d];
      }
    }
    SMALT_UNROLL
    for (int d = 0; d < Form.dims; ++d) {
      if (finishes(d)) pass.input_gradient.store(row, d, gradient[d]);
    }
  }

 private:
  using Lane = RowLane<Form>;

  static SMALT_INLINE void add_level(const nn::GridPass& pass, int index, int row,
                                     float (&totals)[Form.dims]) {
    with_mixing(pass.levels[index], [&](const nn::GridLevel& level) {
      const typename Lane::Cell cell(pass, level, row);
      typename Lane::Real upstream[Lane::kFeatures];
      cell.read_gradient(Lane::part_of(index), row, upstream);
      SMALT_UNROLL
      for (int c = 0; c < Lane::kCorners; ++c) {
        const int corner = Lane::corner(c);
        cell.add_slopes(corner, Lane::part_of(cell.entry(corner)), upstream, totals);
      }
    });
  }
};

}  // namespace smalt::cuda
