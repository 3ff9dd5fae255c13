// mma.sync's operands in each precision, as pairs of adjacent columns in the order of a Fragment.
#pragma once

#include "backends/cuda/ptx/quick_float.cuh"
#include "backends/cuda/ptx/tf32.cuh"
#include "backends/cuda/ptx/warpgroup.cuh"
#include "kernels/nn/activation.hpp"

namespace smalt::cuda {

enum class Space : u8 { global, shared };

// `volatile` keeps the compiler from hoisting a network's weights out of the caller's loop.
template <Space From>
SMALT_INLINE void load_16_bytes(void* to, const u8* from) {
  u32 words[4];
  if constexpr (From == Space::shared) {
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(from)));
  } else {
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(__cvta_generic_to_global(from)));
  }
  memcpy(to, words, sizeof words);
}

template <class T>
struct Operands {
  using Pair = u32;
  using Real = QuickFloat;

  static SMALT_INLINE Pair pair(float first, float second) { return pack<T>(first, second); }
  static SMALT_INLINE float value(Pair pair, int which) { return unpack<T>(pair, which); }
  // sum + 0 * pair, which is NaN wherever `pair` is not finite.
  static SMALT_INLINE Pair spoil(Pair sum, Pair pair) {
    if constexpr (is_same<T, Half>) return propagate_nan(sum, pair);
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(0));
    return sum;
  }
  template <nn::Activation Kind>
  static SMALT_INLINE Pair activated(float first, float second) {
    if constexpr (Kind == nn::Activation::relu) return pack<T, true>(first, second);
    return pair(primal(nn::activate(Kind, Real(first))), primal(nn::activate(Kind, Real(second))));
  }
  // A 16 x 16 `left` times a 16 x 8 `right`.
  static SMALT_INLINE void add_product(float (&sums)[4], const Pair* left, const Pair* right) {
    mma_m16n8k16<T>(sums, left, right);
  }
};

// A step of TF32 takes columns t and t + 4 from each lane. Both operands give it columns 2t and
// 2t + 1 instead, which only reorders the sum.
template <>
struct Operands<float> {
  using Pair = float2;
  using Real = float;

  static SMALT_INLINE Pair pair(float first, float second) { return {first, second}; }
  static SMALT_INLINE float value(Pair pair, int which) { return which == 0 ? pair.x : pair.y; }
  static SMALT_INLINE Pair spoil(Pair sum, Pair pair) {
    return {fma(pair.x, 0.F, sum.x), fma(pair.y, 0.F, sum.y)};
  }
  template <nn::Activation Kind>
  static SMALT_INLINE Pair activated(float first, float second) {
    return {nn::activate(Kind, first), nn::activate(Kind, second)};
  }
  static SMALT_INLINE void add_product(float (&sums)[4], const Pair* left, const Pair* right) {
    cuda::add_product<true>(
        sums,
        {{left[0].x, left[1].x, left[0].y, left[1].y, left[2].x, left[3].x, left[2].y, left[3].y}},
        {{right[0].x, right[0].y, right[1].x, right[1].y}});
  }
};

}  // namespace smalt::cuda
