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
  static constexpr int kFeatures = Form.features / Form.parts();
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
    return whole * Form.parts() + static_cast<int>(threadIdx.x / 2 % Form.parts());
  }
};

}  // namespace smalt::cuda
