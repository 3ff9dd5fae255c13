// Products of floats on the tensor cores, for compute capability 8.0 and later.
//
// TF32 has float16's digits and float32's range; the hardware ignores a float's last 13 bits. That
// is enough for a 16-bit model. For float32's accuracy each operand is split into its rounding to
// TF32 and a remainder. The two products with a remainder are 2^-12 of the whole, so bfloat16 is
// enough for them, and they take one instruction where TF32 would take two.
#pragma once

#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

SMALT_INLINE float round_to_tf32(float x) {
  u32 rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return bit_cast<float>(rounded);
}

// One thread's part of an operand that is 16 deep: half of it for each of two steps of 8. With
// g = lane / 4 and t = lane % 4, a step of a left operand (16 x 8) is elements (g, t), (g + 8, t),
// (g, t + 4) and (g + 8, t + 4), and of a right operand (8 x 8) elements (t, g) and (t + 4, g).
template <int Count>
struct Tf32Fragment {
  float value[Count];

  SMALT_INLINE Tf32Fragment rounded() const {
    Tf32Fragment result;
    SMALT_UNROLL
    for (int i = 0; i < Count; ++i) result.value[i] = round_to_tf32(value[i]);
    return result;
  }

  // A bfloat16 operand that is twice as deep, in which each value lies beside its remainder.
  SMALT_INLINE Fragment<4 * Count> with_remainders(bool remainder_first) const {
    Fragment<4 * Count> result;
    SMALT_UNROLL
    for (int i = 0; i < Count; ++i) {
      const float rest = value[i] - round_to_tf32(value[i]);
      result.pair[i] =
          remainder_first ? pack<BFloat16>(rest, value[i]) : pack<BFloat16>(value[i], rest);
    }
    return result;
  }
};
using Tf32Left = Tf32Fragment<8>;
using Tf32Right = Tf32Fragment<4>;

// `d` is elements (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1) of a 16 x 8 result.
SMALT_INLINE void add_tf32_product(float (&d)[4], const Tf32Left& left, const Tf32Right& right) {
  SMALT_UNROLL
  for (int step = 0; step < 2; ++step) {
    const auto a = [&](int i) { return bit_cast<u32>(left.value[4 * step + i]); };
    const auto b = [&](int i) { return bit_cast<u32>(right.value[2 * step + i]); };
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a(0)), "r"(a(1)), "r"(a(2)), "r"(a(3)), "r"(b(0)), "r"(b(1)));
  }
}

// d += left * right. The tensor cores round their sums towards zero, which over a long sum would
// cost float32 several digits. So a split product is usually summed `Apart`, the small terms first,
// and is added to `d` by the ordinary adder.
template <bool Split, bool Apart = Split>
SMALT_INLINE void add_product(float (&d)[4], const Tf32Left& left, const Tf32Right& right) {
  if constexpr (Apart) {
    float sum[4] = {};
    add_product<Split, false>(sum, left, right);
    SMALT_UNROLL
    for (int i = 0; i < 4; ++i) d[i] += sum[i];
  } else if constexpr (Split) {
    const Fragment<32> a = left.with_remainders(true);
    const Fragment<16> b = right.with_remainders(false);
    mma_m16n8k16<BFloat16>(d, a.pair, b.pair);
    mma_m16n8k16<BFloat16>(d, a.pair + 4, b.pair + 2);
    add_tf32_product(d, left.rounded(), right.rounded());
  } else {
    add_tf32_product(d, left, right);
  }
}

}  // namespace smalt::cuda
