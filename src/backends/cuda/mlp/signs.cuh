// A ReLU's slopes at one bit each, which is all that the backward pass needs of its outputs.
#pragma once

#include "backends/cuda/mlp/relay.cuh"

namespace smalt::cuda {

// The signs of one thread's Fragment. Those of pair i are bits i % 16 and 16 + i % 16 of word i /
// 16. They have a Fragment's type only so that a RelayTile can carry them.
using Signs = Fragment<MlpPlan::kSignColumns>;
using SignTile = RelayTile<MlpPlan::kSignColumns>;

// A mask with all ones in each half of the pair that is positive. The comparison is float16's, and
// is also true for NaN. That makes it right for bfloat16, whose largest values read as float16
// NaNs.
SMALT_INLINE u32 positive(u32 pair) {
  u32 mask;
  asm("set.gtu.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(pair), "r"(0));
  return mask;
}

// The same mask for pair i, from its signs: each half's bit is shifted to the top of that half, and
// prmt replicates it.
SMALT_INLINE u32 positive(const Signs& signs, int i) {
  u32 mask;
  asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(mask) : "r"(signs.pair[i / 16] << (15 - i % 16)));
  return mask;
}

template <int N>
SMALT_INLINE Signs signs_of(const Fragment<N>& activations) {
  static_assert(N <= 16 * MlpPlan::kSignColumns);
  Signs signs{};
  SMALT_UNROLL
  for (int i = 0; i < N / 4; ++i) {
    signs.pair[i / 16] |= positive(activations.pair[i]) & (0x00010001U << i % 16);
  }
  return signs;
}

}  // namespace smalt::cuda
