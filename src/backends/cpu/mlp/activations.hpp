// Activation functions over arrays, in vectors.
#pragma once

#include "backends/cpu/simd/inline_float.hpp"
#include "kernels/nn/mlp_jets.hpp"

namespace smalt::cpu {

// NaN if there is one, whose bits order last.
inline float largest_magnitude(const float* values, int count) {
  u32 largest = 0;
  for (int i = 0; i < count; ++i) largest = max(largest, bit_cast<u32>(abs(values[i])));
  return bit_cast<float>(largest);
}

namespace detail {

// Calls loop(a Real, kind, first, end) to cover a multiple of 16 values. Each kind is passed on as
// a constant, so that its loop vectorises.
template <class Loop>
SMALT_INLINE void with_constant_kind(nn::Activation kind, const float* values, int count,
                                     const Loop& loop) {
  using enum nn::Activation;
  count &= -16;  // Spares the compiler the loops' remainders.
  switch (kind) {
    case relu: return loop(float{}, relu, 0, count);
    case leaky_relu: return loop(float{}, leaky_relu, 0, count);
    case squareplus: return loop(float{}, squareplus, 0, count);
    case exponential: return loop(InlineFloat{}, exponential, 0, count);
    case sigmoid: return loop(InlineFloat{}, sigmoid, 0, count);
    case tanh: return loop(InlineFloat{}, tanh, 0, count);
    case silu: return loop(InlineFloat{}, silu, 0, count);
    case softplus: return loop(InlineFloat{}, softplus, 0, count);
    case sine:
      if (largest_magnitude(values, count) <= InlineFloat::kLargestAngle) {
        return loop(InlineFloat{}, sine, 0, count);
      }
      for (int i = 0; i < count; ++i) {  // So that no result depends on its neighbours.
        abs(values[i]) <= InlineFloat::kLargestAngle ? loop(InlineFloat{}, sine, i, i + 1)
                                                     : loop(float{}, sine, i, i + 1);
      }
      return;
    case none: return loop(float{}, none, 0, count);
  }
}

}  // namespace detail

// Works in place, on a multiple of 16 values. `slopes` may be null.
__attribute__((noinline, flatten)) inline void activate_all(nn::Activation kind,
                                                            float* __restrict values,
                                                            float* __restrict slopes, int count) {
  using nn::primal;
  const auto loop = [&]<class Real>(Real, nn::Activation constant, int first,
                                    int end) __attribute__((always_inline, flatten)) {
    if (slopes == nullptr) {
      for (int i = first; i < end; ++i) values[i] = primal(nn::activate(constant, Real(values[i])));
      return;
    }
    for (int i = first; i < end; ++i) {
      const nn::Dual<Real> result = nn::activate_with_slope(constant, Real(values[i]));
      values[i] = primal(result.value);
      slopes[i] = primal(result.slope);
    }
  };
  detail::with_constant_kind(kind, values, count, loop);
}

// The same, with the first three derivatives.
__attribute__((noinline, flatten)) inline void differentiate_all(
    nn::Activation kind, float* __restrict values, float* __restrict firsts,
    float* __restrict seconds, float* __restrict thirds, int count) {
  const auto loop = [&]<class Real>(Real, nn::Activation constant, int first,
                                    int end) __attribute__((always_inline, flatten)) {
    for (int i = first; i < end; ++i) {
      const nn::Derivatives<3> f = nn::differentiate<3>(constant, Real(values[i]));
      values[i] = f.of_order[0];
      firsts[i] = f.of_order[1];
      seconds[i] = f.of_order[2];
      thirds[i] = f.of_order[3];
    }
  };
  detail::with_constant_kind(kind, values, count, loop);
}

}  // namespace smalt::cpu
