// Activation functions and their chain rule over arrays, in vectors.
#pragma once

#include <limits>

#include "backends/cpu/simd/inline_float.hpp"
#include "backends/cpu/simd/vector.hpp"
#include "kernels/nn/mlp_jets.hpp"

namespace smalt::cpu {

// NaN if there is one, whose bits order last.
inline float largest_magnitude(const float* values, int count) {
  u32 largest = 0;
  for (int i = 0; i < count; ++i) largest = max(largest, bit_cast<u32>(abs(values[i])));
  return bit_cast<float>(largest);
}

inline bool are_finite(const float* values, int count) {
  return largest_magnitude(values, count) <= std::numeric_limits<float>::max();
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

// The same lanes of several arrays, which are `stride` floats apart.
struct AcrossArrays {
  using Lanes __attribute__((vector_size(kVectorBytes), may_alias)) = float;

  float* first;
  int stride;

  Lanes& operator[](int index) const { return *reinterpret_cast<Lanes*>(first + index * stride); }
};

template <class From, class To>
SMALT_INLINE void copy_components(nn::JetForm form, const From& from, To&& to) {
  SMALT_UNROLL
  for (int c = 0; c < nn::JetForm::kMaxComponents; ++c) {
    if (c < form.components()) to[c] = from[c];
  }
}

// Autograd's forms are passed as constants, so that their components stay in registers.
template <class Body>
SMALT_INLINE void with_constant_form(nn::JetForm form, const Body& body) {
  if (form.components() == 1) return body(nn::JetForm::of_order(0));
  if (form.components() == 2) return body(nn::JetForm::of_order(1));
  if (form.components() == 3 && form.seconds == 1) return body(nn::JetForm{1, 1});
  form.mixed ? body(nn::JetForm::of_order(2)) : body(form);
}

inline constexpr int kMostDerivatives = 3;

// Replaces `size` values by their activations. The k-th derivative, up to `order`, is left k times
// that far before them.
inline void differentiate_in_place(nn::Activation kind, int order, float* values, int size) {
  if (order <= 1) return activate_all(kind, values, order == 0 ? nullptr : values - size, size);
  differentiate_all(kind, values, values - size, values - 2 * size, values - 3 * size, size);
}

// Both arrays have `size` floats for each component, and may be the same. The first of `sums` have
// been through differentiate_in_place().
__attribute__((noinline)) inline void push_forward_jets(nn::JetForm form, float* sums,
                                                        float* activations, int size) {
  if (form.components() == 1 && activations == sums) return;
  with_constant_form(form, [&](nn::JetForm constant) __attribute__((always_inline)) {
    Vector<float> y[nn::JetForm::kMaxComponents] = {};
    for (int i = 0; i < size; i += kLanes<float>) {
      nn::push_forward(constant, AcrossArrays{sums + i, -size}, AcrossArrays{sums + i, size}, y);
      copy_components(constant, y, AcrossArrays{activations + i, size});
    }
  });
}

// Turns the gradient of those activations into that of the sums.
__attribute__((noinline)) inline void pull_back_jets(nn::JetForm form, float* sums, float* gradient,
                                                     int size) {
  with_constant_form(form, [&](nn::JetForm constant) __attribute__((always_inline)) {
    Vector<float> g[nn::JetForm::kMaxComponents] = {};
    for (int i = 0; i < size; i += kLanes<float>) {
      copy_components(constant, AcrossArrays{gradient + i, size}, g);
      nn::pull_back(constant, AcrossArrays{sums + i, -size}, AcrossArrays{sums + i, size}, g);
      copy_components(constant, g, AcrossArrays{gradient + i, size});
    }
  });
}

}  // namespace smalt::cpu
