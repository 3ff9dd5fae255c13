// How float16 networks get float32's range.
//
// A fused kernel turns whatever float16 cannot hold into NaN, which passes through every product
// and activation, and so shows in that row's outputs and loss. Such "stray" rows are then done
// again in float32. Layer by layer, operands are floats anyway, and only their digits are rounded.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::nn {

SMALT_INLINE float quiet_nan() { return bit_cast<float>(0x7fc00000U); }

// Activations would hide an infinity.
SMALT_INLINE float finite_or_nan(float x) { return multiply_add(x, 0.F, x); }

// Inputs that are all below this lose too many digits among float16's subnormals.
inline constexpr float kTinyInput = 0x1p-16F;
SMALT_INLINE bool is_tiny(float largest) { return largest > 0 && largest < kTinyInput; }

// `x` with as many digits as `precision` has, at any magnitude.
SMALT_INLINE float round_digits(DType precision, float x) {
  constexpr float kLargest = 0x1.ffcp127F;
  constexpr int kDropped = 13;
  if (precision != DType::float16 || !is_finite(x)) return round_to(precision, x);
  const u32 word = bit_cast<u32>(clamp(x, -kLargest, kLargest));
  const u32 to_even = (1U << (kDropped - 1)) - 1 + (word >> kDropped & 1U);
  return bit_cast<float>((word + to_even) >> kDropped << kDropped);
}

}  // namespace smalt::nn
