// Moving values among the four adjacent lanes that share a row of a Fragment or an Accumulator.
#pragma once

#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

SMALT_INLINE u32 swap_with_lane(u32 word, int mask) { return __shfl_xor_sync(~0U, word, mask); }
SMALT_INLINE float swap_with_lane(float x, int mask) { return __shfl_xor_sync(~0U, x, mask); }
SMALT_INLINE float2 swap_with_lane(float2 pair, int mask) {
  return {swap_with_lane(pair.x, mask), swap_with_lane(pair.y, mask)};
}

// Item i of lane t trades places with item t of lane i.
template <class Item>
SMALT_INLINE void transpose_in_quad(Item (&items)[4]) {
  SMALT_UNROLL
  for (int distance = 2; distance > 0; distance /= 2) {
    const bool upper = (lane() & distance) != 0;
    SMALT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      const Item received = swap_with_lane(upper ? items[i] : items[i + distance], distance);
      items[i] = upper ? received : items[i];
      items[i + distance] = upper ? items[i + distance] : received;
    }
  }
}

}  // namespace smalt::cuda
