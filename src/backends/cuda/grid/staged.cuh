// The coarse levels of a grid, which are so small that one feature of all their entries fits in
// shared memory. That serves scattered accesses several times as fast as the caches do. A block
// takes one feature of one level, for `block_rows` rows.
#pragma once

#include "backends/cuda/grid/lanes.cuh"

namespace smalt::cuda {

template <GridForm Form>
class StagedLevel {
 public:
  SMALT_INLINE StagedLevel(const nn::GridPass& pass, const nn::GridLevel& level, int column,
                           int first_row)
      : pass_(pass), level_(level), column_(column), first_row_(first_row) {}

  // The forward pass: copies the level to shared memory, then interpolates from there. It sums even
  // and odd corners separately, as GridGather's two lanes do, so that a row's features do not
  // depend on which kernel the size of its batch selects.
  SMALT_INLINE void gather() const {
    const float* table = pass_.table.plane[0].data() + first_value();
#pragma unroll 8
    for (u32 entry = threadIdx.x; entry < level_.entries; entry += kThreads) {
      staged()[entry] = table[entry * Form.features];
    }
    __syncthreads();
    for_each_row<false>([&](const Cell& cell, int row, Real /*upstream*/) {
      float accumulator[2] = {};
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c)
        accumulator[c % 2] = fma(cell.weight(c), staged()[entry_of(cell, c)], accumulator[c % 2]);
      if (row >= end_row_) return;
      pass_.output.store(row, column_, accumulator[0] + accumulator[1]);
      pass_.keep_overflow(row, column_, accumulator[0] + accumulator[1]);
    });
  }

  // The table's gradient: sums it with atomics in shared memory, then adds it to device memory
  // once. Lanes would queue for the entries of a small level, so they get copies of their own.
  SMALT_INLINE void scatter(const Group& group) const {
    int copies = 32;
    while (copies > 1 && level_.entries * copies > kCopiedSums) copies /= 2;
    const u32 size = level_.entries * copies;
    for (u32 i = threadIdx.x; i < size; i += kThreads) staged()[i] = 0;
    __syncthreads();
    float* own = staged() + (threadIdx.x & (copies - 1));
    for_each_row<true>([&](const Cell& cell, int row, Real upstream) {
      pass_.screen(group, nn::component(upstream, 0));
      float terms[kCorners];
      SMALT_UNROLL
      for (int c = 0; c < kCorners; ++c)
        terms[c] = nn::highest(cell.weight(c) * (row < end_row_ ? upstream : Real(0.F)));
      if (sum_neighbours(cell, terms) && row < end_row_) {
        SMALT_UNROLL
        for (int c = 0; c < kCorners; ++c) atomicAdd(own + entry_of(cell, c) * copies, terms[c]);
      }
    });
    __syncthreads();
    float* gradient = pass_.table_gradient.data() + first_value();
    for (u32 entry = threadIdx.x; entry < level_.entries; entry += kThreads) {
      float sum = 0;
      // Each lane starts at another copy, and so in another bank.
      for (int i = 0; i < copies; ++i)
        sum += staged()[entry * copies + ((entry + i) & (copies - 1))];
      if (sum != 0) atomicAdd(gradient + entry * Form.features, sum);
    }
  }

 private:
  using Real = nn::Jet<Form.order>;
  using Cell = nn::GridCell<Form.order, Form.dims, Form.features>;
  static constexpr int kThreads = 1024;
  static constexpr int kCorners = 1 << Form.dims;

  // Loads several rows before it visits any, to hide their latency. Whole warps take part, so rows
  // past the end repeat the last one.
  template <bool ReadsUpstream, class Visit>
  SMALT_INLINE void for_each_row(const Visit& visit) const {
    constexpr int kAtOnce = Form.order == 0 ? 4 : 1;
    for (int start = first_row_; start < end_row_; start += kAtOnce * kThreads) {
      const auto row = [&](int i) { return start + i * kThreads + static_cast<int>(threadIdx.x); };
      const auto read = [&](int i) { return min(row(i), end_row_ - 1); };
      Real upstream[kAtOnce] = {};
      SMALT_UNROLL
      for (int i = 0; i < kAtOnce && ReadsUpstream; ++i) {
        upstream[i] = pass_.output.load<Form.order>(read(i), column_);
      }
      const auto cell = [&](int i) { return Cell(pass_, level_, read(i)); };
      if constexpr (kAtOnce == 1) {
        visit(cell(0), row(0), upstream[0]);
      } else {
        const Cell cells[kAtOnce] = {cell(0), cell(1), cell(2), cell(3)};
        SMALT_UNROLL
        for (int i = 0; i < kAtOnce; ++i) visit(cells[i], row(i), upstream[i]);
      }
    }
  }

  static SMALT_INLINE float* staged() { return reinterpret_cast<float*>(target::shared_memory); }
  SMALT_INLINE u32 entry_of(const Cell& cell, int corner) const {
    return static_cast<u32>(cell.entry(corner) - level_.first_entry);
  }
  SMALT_INLINE i64 first_value() const {
    return level_.first_entry * Form.features + column_ % Form.features;
  }

  // Atomics on one address are serialised, and adjacent rows, such as a ray's samples, often share
  // a cell. So each run of lanes in one cell does a segmented reduction into its first lane, the
  // leader, which alone returns true.
  static SMALT_INLINE bool sum_neighbours(const Cell& cell, float (&terms)[kCorners]) {
    const int lane = threadIdx.x % 32;
    bool is_leader = lane == 0;
    SMALT_UNROLL
    for (int d = 0; d < Form.dims; ++d)
      is_leader |= __shfl_up_sync(~0U, cell.lower(d), 1) != cell.lower(d);
    const u32 leaders = __ballot_sync(~0U, is_leader);
    if (leaders == ~0U) return true;
    const int followers = __ffs((leaders >> 1 | 0x80000000U) >> lane) - 1;
#pragma unroll 1
    for (int distance = 1; __any_sync(~0U, distance <= followers); distance *= 2) {
      SMALT_UNROLL
      for (float& term : terms) {
        const float later = __shfl_down_sync(~0U, term, distance);
        if (distance <= followers) term += later;
      }
    }
    return is_leader;
  }

  const nn::GridPass& pass_;
  const nn::GridLevel& level_;
  int column_;
  int first_row_;
  int end_row_ = min(first_row_ + pass_.work.block_rows, pass_.work.rows);
};

template <GridForm Form, bool Scatter>
struct GridStaged {
  ScatterArguments given;

  SMALT_INLINE void operator()(Group& group) const {
    // Programmatic dependent launch: the fine levels' kernel may start now; see Alongside.
    target::launch_dependents();
    const nn::GridPass pass = in_form<Form>(given.pass);
    if (Scatter && given.contested_levels > 0 && rows_are_coherent<Form.dims>(pass)) return;
    const int columns = pass.work.slices * Form.features;
    const int column = blockIdx.x % columns;
    with_mixing(pass.levels[column / Form.features], [&](const nn::GridLevel& level) {
      const StagedLevel<Form> staged(pass, level, column,
                                     blockIdx.x / columns * pass.work.block_rows);
      if constexpr (Scatter) {
        staged.scatter(group);
      } else {
        staged.gather();
      }
    });
  }
};

}  // namespace smalt::cuda
