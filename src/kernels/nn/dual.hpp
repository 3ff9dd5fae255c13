// Dual numbers. Every activation and encoding is written once over a type Real; running it on a
// Dual gives its derivative, and nesting gives the higher ones.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::nn {

using smalt::cos;
using smalt::exp;
using smalt::sin;
using smalt::sqrt;
using smalt::tanh;

SMALT_INLINE float primal(float x) { return x; }
SMALT_INLINE float logistic(float x) { return 1 / (1 + exp(-x)); }
SMALT_INLINE float softplus(float x) { return max(x, 0.F) + log1p(exp(-abs(x))); }

template <class Real>
struct Dual {
  Real value;
  Real slope;

  Dual() = default;
  Dual(Real at, Real rate) : value(at), slope(rate) {}
  // NOLINTNEXTLINE(google-explicit-constructor): constants mix freely with variables.
  Dual(float constant) : value(constant), slope(0.F) {}

  static Dual variable(Real at) { return {at, Real(1.F)}; }

  friend float primal(Dual x) { return primal(x.value); }

  friend Dual operator-(Dual x) { return {-x.value, -x.slope}; }
  friend Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.value * b.slope + a.slope * b.value};
  }
  friend Dual operator/(Dual a, Dual b) {
    const Real quotient = a.value / b.value;
    return {quotient, (a.slope - quotient * b.slope) / b.value};
  }
  // A constant's zero slope would cost products, and turn an infinite value into NaN.
  friend Dual operator+(Dual a, float b) { return {a.value + b, a.slope}; }
  friend Dual operator-(Dual a, float b) { return {a.value - b, a.slope}; }
  friend Dual operator*(Dual a, float b) { return {a.value * b, a.slope * b}; }
  friend Dual operator*(float a, Dual b) { return b * a; }

  friend Dual sin(Dual x) { return {sin(x.value), cos(x.value) * x.slope}; }
  friend Dual cos(Dual x) { return {cos(x.value), -sin(x.value) * x.slope}; }
  friend Dual softplus(Dual x) { return {softplus(x.value), logistic(x.value) * x.slope}; }
  friend Dual exp(Dual x) {
    const Real y = exp(x.value);
    return {y, y * x.slope};
  }
  friend Dual sqrt(Dual x) {
    const Real y = sqrt(x.value);
    return {y, x.slope / (2.F * y)};
  }
  friend Dual tanh(Dual x) {
    const Real y = tanh(x.value);
    return {y, (1.F - y * y) * x.slope};
  }
  friend Dual logistic(Dual x) {
    const Real y = logistic(x.value);
    return {y, y * (1.F - y) * x.slope};
  }
};

template <int Order>
struct JetOf {
  using type = Dual<typename JetOf<Order - 1>::type>;
};
template <>
struct JetOf<0> {
  using type = float;
};

// A value and its derivatives along each subset of `Order` directions: 2^Order floats, of which
// number s belongs to the directions whose bits are set in s.
template <int Order>
using Jet = typename JetOf<Order>::type;

template <class Real>
inline constexpr int kComponents = 1;
template <class Real>
inline constexpr int kComponents<Dual<Real>> = 2 * kComponents<Real>;

SMALT_INLINE float component(float x, int /*subset*/) { return x; }
template <class Real>
SMALT_INLINE float component(Dual<Real> x, int subset) {
  constexpr int kHalf = kComponents<Real>;
  return subset < kHalf ? component(x.value, subset) : component(x.slope, subset - kHalf);
}

// The derivative along all the directions.
template <class Real>
SMALT_INLINE float highest(Real x) {
  return component(x, kComponents<Real> - 1);
}

// The jet whose component s is part(s).
template <int Order, class Part>
SMALT_INLINE Jet<Order> make_jet(const Part& part, int first = 0) {
  if constexpr (Order == 0) {
    return part(first);
  } else {
    return {make_jet<Order - 1>(part, first),
            make_jet<Order - 1>(part, first + (1 << (Order - 1)))};
  }
}

}  // namespace smalt::nn
