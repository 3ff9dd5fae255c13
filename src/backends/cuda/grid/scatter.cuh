// The gradient for a grid's table.
#pragma once

#include "backends/cuda/grid/lanes.cuh"

namespace smalt::cuda {

// From Hopper on, one vector atomic adds two or four floats.
#if __CUDA_ARCH__ >= 900 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ >= 1)
inline constexpr bool kHasVectorAtomics = true;
#else
inline constexpr bool kHasVectorAtomics = false;
#endif

template <int Count>
SMALT_INLINE void add_atomically(float* to, const float* terms) {
  if constexpr (kHasVectorAtomics && Count == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(terms[0]), "f"(terms[1]));
  } else if constexpr (kHasVectorAtomics && Count == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(terms[0]),
                 "f"(terms[1]), "f"(terms[2]), "f"(terms[3]));
  } else {
    SMALT_UNROLL
    for (int i = 0; i < Count; ++i) atomicAdd(to + i, terms[i]);
  }
}

// Adds to the table's gradient with vector atomics, whose number sets the speed. A set of lanes
// takes a run of consecutive rows, such as a ray's samples, and sums in registers for as long as a
// vertex stays a corner of their cell. A vertex's register is chosen by the parities of its
// coordinates, so it keeps its place when the rows pass into a neighbouring cell.
template <GridForm Form>
struct GridScatter {
  ScatterArguments given;

  SMALT_INLINE void operator()(Group& group) const {
    const nn::GridPass pass = in_form<Form>(given.pass);
    const u32 blocks = pass.work.blocks();
    const u32 levels = pass.work.slices;
    const int index = given.level_by_level ? blockIdx.x / blocks : blockIdx.x % levels;
    const int first = (given.level_by_level ? blockIdx.x % blocks : blockIdx.x / levels) * kRows;
    if (index < given.contested_levels && !rows_are_coherent<Form.dims>(pass)) return;
    const int rows = min(kRows, pass.work.rows - first);
    nn::GridPass own = pass;
    own.input = pass.input.row_range(first, rows);
    own.output =
        pass.output.row_range(first, rows).column_range(index * Form.features, Form.features);
    if constexpr (kStagesRows) {
      own.input = staged<Form.dims>(own.input, rows, 0);
      own.output = staged<Form.features>(own.output, rows, Form.dims);
      __syncthreads();
    }
    with_mixing(pass.levels[index],
                [&](const nn::GridLevel& level) { scatter(group, own, level, rows); });
  }

 private:
  using Lane = RowLane<Form>;
  using Real = typename Lane::Real;
  using Sums = float[Lane::kFeatures];
  static constexpr int kRows = Form.scattered_rows();
  static constexpr bool kStagesRows = Form.order == 0;

  // A gap after each run puts the runs in different banks.
  static constexpr SMALT_INLINE int spaced(int row) {
    return kStagesRows ? row + static_cast<u32>(row) / kScatteredRun : row;
  }

  // A copy in shared memory. Read in place, each run would make requests of its own.
  template <int Columns>
  static SMALT_INLINE nn::Planes staged(const nn::Planes& from, int rows, int first_column) {
    constexpr int kEach = kRows / kGridBlockSize;
    const auto row = [](int i) { return i * kGridBlockSize + static_cast<int>(threadIdx.x); };
    float* start = reinterpret_cast<float*>(target::shared_memory) + first_column * spaced(kRows);
    const Matrix copy{start, spaced(kRows), Columns, 1, spaced(kRows)};
    float values[kEach][Columns];
    SMALT_UNROLL
    for (int i = 0; i < kEach; ++i) {
      SMALT_UNROLL
      for (int c = 0; c < Columns; ++c) values[i][c] = from.load<0>(min(row(i), rows - 1), c);
    }
    SMALT_UNROLL
    for (int i = 0; i < kEach; ++i) {
      SMALT_UNROLL
      for (int c = 0; c < Columns; ++c) copy.store(spaced(row(i)), c, values[i][c]);
    }
    return {{copy}};
  }

  // Whole warps take part, so steps past the last row repeat it with no gradient.
  static SMALT_INLINE void scatter(const Group& group, const nn::GridPass& pass,
                                   const nn::GridLevel& level, int rows) {
    u32 held_entries[Lane::kCorners] = {};
    Sums held[Lane::kCorners] = {};
#pragma unroll 1
    for (int step = 0; step < kScatteredRun; ++step) {
      const int own = Lane::set() * kScatteredRun + step;
      const int row = spaced(min(own, rows - 1));
      const typename Lane::Cell cell(pass, level, row);
      Real upstream[Lane::kFeatures];
      cell.read_gradient(Lane::part_of(0), row, upstream);
      SMALT_UNROLL
      for (Real& each : upstream) {
        pass.screen(group, nn::component(each, 0));
        if (own >= rows) each = Real(0.F);
      }
      int parities = 0;
      SMALT_UNROLL
      for (int d = 0; d < Form.dims; ++d) parities |= (cell.lower(d) & 1) << d;
      SMALT_UNROLL
      for (int c = 0; c < Lane::kCorners; ++c) {
        const int corner = Lane::corner(c) ^ parities;
        const u32 entry = cell.entry(corner) - level.first_entry;
        const bool moved = entry != held_entries[c];
        if (step > 0) flush(pass, level, held_entries[c], held[c], moved);
        held_entries[c] = entry;
        const Real weight = cell.weight(corner);
        SMALT_UNROLL
        for (int f = 0; f < Lane::kFeatures; ++f) {
          held[c][f] = (moved ? 0 : held[c][f]) + nn::highest(weight * upstream[f]);
        }
      }
    }
    SMALT_UNROLL
    for (int c = 0; c < Lane::kCorners; ++c) flush(pass, level, held_entries[c], held[c], true);
  }

  // Adds the sums to their entry if they are due, and not all zero.
  static SMALT_INLINE void flush(const nn::GridPass& pass, const nn::GridLevel& level, u32 entry,
                                 const Sums& sums, bool due) {
    float* to = pass.table_gradient.data() + Lane::part_of(level.first_entry) * Lane::kFeatures +
                u64{entry} * Form.features;
    u32 bits = 0;
    SMALT_UNROLL
    for (const float sum : sums) bits |= bit_cast<u32>(sum);
    due &= bits != 0;
    if constexpr (Form.features == 2 && kHasVectorAtomics) {
      // One lane's request for 16 bytes costs the L2 cache less than two lanes' for 8 each.
      const u32 place = due ? entry + static_cast<u32>(level.first_entry & 1) : ~0U;
      const bool adjacent = (place ^ __shfl_xor_sync(~0U, place, 1)) == 1;
      const float both[] = {sums[0], sums[1], __shfl_xor_sync(~0U, sums[0], 1),
                            __shfl_xor_sync(~0U, sums[1], 1)};
      if (adjacent && place % 2 == 0) add_atomically<4>(to, both);
      due &= !adjacent;
    }
    if (due) add_atomically<Lane::kFeatures>(to, sums);
  }
};

// Runs Kernel at the same time as the kernel before it in the stream, by programmatic dependent
// launch: it skips the griddepcontrol.wait with which every other kernel starts. The earlier kernel
// must have called launch_dependents(), and must touch none of the same results. The last block
// does wait, so that this kernel ends only after that one, and later kernels follow both.
template <class Kernel>
struct Alongside : Kernel {
  using DefersGridDependency = void;

  SMALT_INLINE void operator()(Group& group) const {
    __threadfence();  // Drops stale lines from this multiprocessor's L1 cache.
    Kernel::operator()(group);
    if (blockIdx.x == gridDim.x - 1) target::wait_for_grid_dependency();
  }
};

}  // namespace smalt::cuda
