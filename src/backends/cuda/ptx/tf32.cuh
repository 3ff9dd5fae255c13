// Products of floats on the tensor cores, for compute capability 8.0 and later.
//
// TF32 has float16's digits and float32's range; the hardware ignores a float's last 13 bits. That
// is enough for a 16-bit model. For float32's accuracy each operand is split into the part that the
// hardware reads and the remainder, and three products are summed ("3xTF32").
#pragma once

#include "smalt/kernel.hpp"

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

  SMALT_INLINE Tf32Fragment remainder() const {
    constexpr u32 kRead = ~0U << 13;
    Tf32Fragment rest;
    SMALT_UNROLL
    for (int i = 0; i < Count; ++i) {
      rest.value[i] = value[i] - bit_cast<float>(bit_cast<u32>(value[i]) & kRead);
    }
    return rest;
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
// cost float32 several digits. So a split product is summed apart, the small terms first, and is
// added to `d` by the ordinary adder.
template <bool Split>
SMALT_INLINE void add_product(float (&d)[4], const Tf32Left& left, const Tf32Right& right) {
  if constexpr (Split) {
    float sum[4] = {};
    add_tf32_product(sum, left.remainder(), right);
    add_tf32_product(sum, left, right.remainder());
    add_tf32_product(sum, left, right);
    SMALT_UNROLL
    for (int i = 0; i < 4; ++i) d[i] += sum[i];
  } else {
    add_tf32_product(d, left, right);
  }
}

}  // namespace smalt::cuda
