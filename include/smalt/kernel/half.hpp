// The two 16-bit floating-point storage types. Arithmetic on them happens in float.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt {

// IEEE binary16. The generic conversions have no branches, so that loops over them vectorise.
struct Half {
  u16 bits;

  Half() = default;

  SMALT_INLINE explicit Half(float value) {
#ifdef __CUDACC__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif defined(__SYCL_DEVICE_ONLY__)
    bits = bit_cast<u16>(static_cast<_Float16>(value));
#else
    const u32 word = bit_cast<u32>(value);
    const u32 magnitude = word & 0x7fffffffU;
    // Adding 0.5 leaves a subnormal result in the low bits, rounded by the adder.
    const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
    const u32 normal = (magnitude - kRebias + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    const u32 special = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    const u32 finite = magnitude < 0x38800000U ? subnormal : normal;
    bits =
        static_cast<u16>(((word >> 16) & 0x8000U) | (magnitude < 0x47800000U ? finite : special));
#endif
  }

  // NOLINTNEXTLINE(google-explicit-constructor): widening is exact.
  SMALT_INLINE operator float() const {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__SYCL_DEVICE_ONLY__)
    return bit_cast<_Float16>(bits);
#else
    const u32 magnitude = bits & 0x7fffU;
    const u32 subnormal = bit_cast<u32>(static_cast<float>(static_cast<i32>(magnitude)) * 0x1p-24F);
    const u32 normal = (magnitude << 13) + (magnitude < 0x7c00U ? kRebias : 2 * kRebias);
    return bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | ((bits & 0x8000U) << 16));
#endif
  }

 private:
  static constexpr u32 kRebias = (127U - 15U) << 23;
};

// The upper half of a float, rounded to nearest even.
struct BFloat16 {
  u16 bits;

  BFloat16() = default;

  SMALT_INLINE explicit BFloat16(float value) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 word = bit_cast<u32>(value);
    const u32 rounded = (word + 0x7fffU + ((word >> 16) & 1U)) >> 16;
    bits = static_cast<u16>((word & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded);
#endif
  }

  // NOLINTNEXTLINE(google-explicit-constructor): widening is exact.
  SMALT_INLINE operator float() const { return bit_cast<float>(u32{bits} << 16); }
};

}  // namespace smalt
