// A ReLU's slopes at one bit each, which is all that the backward pass needs of its outputs.
#pragma once

#include "backends/cuda/kernels/mlp_relay.hpp"

namespace smalt::cuda {

// Pair i's two signs are bits i % 16 and 16 + i % 16 of word i / 16.
using Signs = Packed<MlpPlan::kSignColumns>;
using SignTile = RelayTile<MlpPlan::kSignColumns>;

// All ones in each half that is positive. Counting float16's NaNs makes it right for bfloat16.
SMALT_INLINE u32 positive(u32 pair) {
  u32 mask;
  asm("set.gtu.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(pair), "r"(0));
  return mask;
}

// The same for pair i, from its signs: each half's bit is moved to the top and spread over it.
SMALT_INLINE u32 positive(const Signs& signs, int i) {
  u32 mask;
  asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(mask) : "r"(signs.pair[i / 16] << (15 - i % 16)));
  return mask;
}

template <int N>
SMALT_INLINE Signs signs_of(const Packed<N>& activations) {
  static_assert(N <= 16 * MlpPlan::kSignColumns);
  Signs signs{};
  SMALT_UNROLL
  for (int i = 0; i < N / 4; ++i) {
    signs.pair[i / 16] |= positive(activations.pair[i]) & (0x00010001U << i % 16);
  }
  return signs;
}

}  // namespace smalt::cuda
