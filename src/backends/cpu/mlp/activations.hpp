// Activation functions over arrays, in vectors.
#pragma once

#include "backends/cpu/simd/inline_float.hpp"
#include "kernels/nn/activation.hpp"

namespace smalt::cpu {
namespace detail {

template <class Real>
SMALT_INLINE void activate_as(nn::Activation kind, float* __restrict values,
                              float* __restrict slopes, int count) {
  using nn::primal;
  if (slopes == nullptr) {
    for (int i = 0; i < count; ++i) values[i] = primal(nn::activate(kind, Real(values[i])));
    return;
  }
  for (int i = 0; i < count; ++i) {
    const nn::Dual<Real> result = nn::activate_with_slope(kind, Real(values[i]));
    values[i] = primal(result.value);
    slopes[i] = primal(result.slope);
  }
}

}  // namespace detail

// NaN if there is one, whose bits order last.
inline float largest_magnitude(const float* values, int count) {
  u32 largest = 0;
  for (int i = 0; i < count; ++i) largest = max(largest, bit_cast<u32>(abs(values[i])));
  return bit_cast<float>(largest);
}

// Works in place, on a multiple of 16 values. `slopes` may be null. Each kind is passed on as a
// constant, so that its loop vectorises.
__attribute__((noinline, flatten)) inline void activate_all(nn::Activation kind, float* values,
                                                            float* slopes, int count) {
  using enum nn::Activation;
  using detail::activate_as;
  count &= -16;  // Spares the compiler the loops' remainders.
  switch (kind) {
    case relu: return activate_as<float>(relu, values, slopes, count);
    case leaky_relu: return activate_as<float>(leaky_relu, values, slopes, count);
    case squareplus: return activate_as<float>(squareplus, values, slopes, count);
    case exponential: return activate_as<InlineFloat>(exponential, values, slopes, count);
    case sigmoid: return activate_as<InlineFloat>(sigmoid, values, slopes, count);
    case tanh: return activate_as<InlineFloat>(tanh, values, slopes, count);
    case silu: return activate_as<InlineFloat>(silu, values, slopes, count);
    case softplus: return activate_as<InlineFloat>(softplus, values, slopes, count);
    case sine:
      if (largest_magnitude(values, count) <= InlineFloat::kLargestAngle) {
        return activate_as<InlineFloat>(sine, values, slopes, count);
      }
      for (int i = 0; i < count; ++i) {  // So that no result depends on its neighbours.
        float* slope = slopes == nullptr ? nullptr : slopes + i;
        abs(values[i]) <= InlineFloat::kLargestAngle
            ? activate_as<InlineFloat>(sine, values + i, slope, 1)
            : activate_as<float>(sine, values + i, slope, 1);
      }
      return;
    case none: return activate_as<float>(none, values, slopes, count);
  }
}

}  // namespace smalt::cpu
