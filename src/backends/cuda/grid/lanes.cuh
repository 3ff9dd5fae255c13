// The grid encoding: each row interpolates between the table entries at the corners of its cell, in
// every level. The speed is set by the number of requests to the caches. So two adjacent lanes
// share a row, and take the corners on either side of the first dimension: those mostly lie in one
// 32-byte sector, and the hardware then merges the two requests.
#pragma once

#include "backends/cuda/grid/form.cuh"

namespace smalt::cuda {

// This lane's share of a row. Where an entry has two parts, it is as if the table had twice the
// entries and the output twice the levels, each with half the features.
template <GridForm Form>
struct RowLane {
  static constexpr int kLanes = Form.lanes();
  static constexpr int kParts = Form.parts();
  static constexpr int kFeatures = Form.features / kParts;
  static constexpr int kCorners = 1 << (Form.dims - 1);
  using Real = nn::Jet<Form.order>;
  using Cell = nn::GridCell<Form.order, Form.dims, kFeatures>;

  // Which of the block's sets of lanes this one is in.
  static SMALT_INLINE int set() { return threadIdx.x / kLanes; }
  static SMALT_INLINE int side() { return threadIdx.x % 2; }
  static SMALT_INLINE int corner(int own) { return 2 * own + side(); }

  // This lane's part of an entry, or of a level.
  template <class Index>
  static SMALT_INLINE Index part_of(Index whole) {
    return whole * kParts + static_cast<int>(threadIdx.x / 2 % kParts);
  }
};

// Whether most of a sample of rows share their coarsest cell with the next row, as a ray's samples
// do. Sums in registers then beat sums in shared memory. Every warp finds the same answer.
template <int Dims>
SMALT_INLINE bool rows_are_coherent(const nn::GridPass& pass) {
  const nn::GridLevel level = pass.levels[0];
  const int row = threadIdx.x % 32 * ((pass.work.rows - 1) / 32);
  const nn::GridCell<0, Dims, 1> cell(pass, level, row);
  const nn::GridCell<0, Dims, 1> next(pass, level, min(row + 1, pass.work.rows - 1));
  bool same = true;
  SMALT_UNROLL
  for (int d = 0; d < Dims; ++d) same &= cell.lower(d) == next.lower(d);
  return __popc(__ballot_sync(~0U, same)) > 16;
}

}  // namespace smalt::cuda
