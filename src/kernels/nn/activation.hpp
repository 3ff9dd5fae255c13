// The activation functions.
#pragma once

#include "kernels/nn/dual.hpp"

namespace smalt::nn {

enum class Activation : u8 {
  none,
  relu,
  leaky_relu,
  exponential,
  sigmoid,
  tanh,
  sine,
  silu,
  softplus,
  squareplus,
};

// NaN passes through each of them.
template <class Real>
SMALT_INLINE Real activate(Activation kind, Real x) {
  constexpr float kSharpness = 10;
  switch (kind) {
    case Activation::none: break;
    case Activation::relu: return primal(x) <= 0 ? Real(0.F) : x;
    case Activation::leaky_relu: return primal(x) <= 0 ? 0.01F * x : x;
    case Activation::exponential: return exp(x);
    case Activation::sigmoid: return logistic(x);
    case Activation::tanh: return tanh(x);
    case Activation::sine: return sin(x);
    case Activation::silu: return x * logistic(x);
    case Activation::softplus: return softplus(kSharpness * x) * (1 / kSharpness);
    case Activation::squareplus: {
      const Real y = kSharpness * x;
      const Real smooth = (y + sqrt(y * y + 4.F)) * (0.5F / kSharpness);
      const Real sharp = primal(x) <= 0 ? Real(0.F) : x;
      return abs(primal(x)) < 0x1p40F ? smooth : sharp;  // The square may overflow.
    }
  }
  return x;
}

template <class Real>
SMALT_INLINE Dual<Real> activate_with_slope(Activation kind, Real x) {
  return activate(kind, Dual<Real>::variable(x));
}

}  // namespace smalt::nn
