// Moving values between the lanes of a warp, all of which must take part.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt::target {

// The value of the lane whose number differs from this one's in the bits of `mask`.
template <class T>
SMALT_INLINE T swap_with_lane(T value, int mask) {
  static_assert(sizeof(T) % 4 == 0);
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  SMALT_UNROLL
  for (u32& word : words) word = __shfl_xor_sync(~0U, word, mask);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Within each run of `Lanes` adjacent lanes, item i of lane t trades places with item t of lane i.
template <class Item, int Lanes>
SMALT_INLINE void transpose_among_lanes(Item (&items)[Lanes]) {
  SMALT_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    const bool upper = (threadIdx.x & distance) != 0;
    SMALT_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      if ((i & distance) != 0) continue;
      const Item received = swap_with_lane(upper ? items[i] : items[i + distance], distance);
      items[i] = upper ? received : items[i];
      items[i + distance] = upper ? items[i + distance] : received;
    }
  }
}

}  // namespace smalt::target
