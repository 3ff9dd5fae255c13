// Carrying derivatives through an MLP beside its values; docs/internals/fused-jets.md explains.
#pragma once

#include "kernels/nn/mlp.hpp"

namespace smalt::nn {

// Which derivatives travel with a value. Component 0 is the value, the next `firsts` are its
// derivatives along as many directions, and the last `seconds` are second derivatives.
struct JetForm {
  static constexpr int kMaxComponents = 9;

  int firsts = 0;
  int seconds = 0;
  // Second derivative i is taken along direction i, and then along direction i + mixed.
  bool mixed = false;

  // The components of a Jet<order>, in their order.
  static constexpr JetForm of_order(int order) { return {order, order / 2, order == 2}; }

  constexpr int components() const { return 1 + firsts + seconds; }
  constexpr int order() const { return seconds > 0 ? 2 : firsts > 0 ? 1 : 0; }
};

// An activation's value at one point, then its first `Order` derivatives there.
template <int Order>
struct Derivatives {
  float of_order[Order + 1];
};

template <int Order, class Real>
SMALT_INLINE auto along_every_direction(Real x) {
  if constexpr (Order == 0) {
    return x;
  } else {
    auto lower = along_every_direction<Order - 1>(x);
    return Dual<decltype(lower)>::variable(lower);
  }
}

template <int Order, class Nested>
SMALT_INLINE void collect_derivatives(const Nested& y, float* to) {
  *to = primal(y);
  if constexpr (Order > 0) collect_derivatives<Order - 1>(y.slope, to + 1);
}

template <int Order, class Real>
SMALT_INLINE Derivatives<Order> differentiate(Activation kind, Real x) {
  Derivatives<Order> result;
  collect_derivatives<Order>(activate(kind, along_every_direction<Order>(x)), result.of_order);
  return result;
}

// The chain rule for the components of y = f(z). `f[k]` is f's k-th derivative at z's value, and
// each argument is anything that can be indexed. `y` may be `z`.
template <class Function, class Sums, class Result>
SMALT_INLINE void push_forward(JetForm form, const Function& f, const Sums& z, Result&& y) {
  SMALT_UNROLL
  for (int i = 0; i < form.seconds; ++i) {
    const int second = 1 + form.firsts + i;
    y[second] = f[2] * z[1 + i] * z[1 + i + int{form.mixed}] + f[1] * z[second];
  }
  SMALT_UNROLL
  for (int first = 1; first <= form.firsts; ++first) y[first] = f[1] * z[first];
  y[0] = f[0];
}

// The transpose of push_forward()'s Jacobian: turns the gradient `g` with respect to y's components
// into that with respect to z's, in place. It needs one more derivative of f.
template <class Function, class Sums, class Gradient>
SMALT_INLINE void pull_back(JetForm form, const Function& f, const Sums& z, Gradient&& g) {
  g[0] *= f[1];
  SMALT_UNROLL
  for (int first = 1; first <= form.firsts; ++first) {
    g[0] += g[first] * f[2] * z[first];
    g[first] *= f[1];
  }
  SMALT_UNROLL
  for (int i = 0; i < form.seconds; ++i) {
    const int second = 1 + form.firsts + i;
    const int one = 1 + i;
    const int other = one + int{form.mixed};
    g[0] += g[second] * (f[3] * z[one] * z[other] + f[2] * z[second]);
    g[one] += g[second] * f[2] * z[other];
    g[other] += g[second] * f[2] * z[one];
    g[second] *= f[1];
  }
}

// A matrix for each component. An absent one reads as zero, and is not written.
struct Components {
  Matrix of[JetForm::kMaxComponents];

  constexpr bool has(int component) const { return of[component].data != nullptr; }
  // Zero if none is present.
  constexpr int columns() const {
    for (const Matrix& matrix : of) {
      if (matrix.data != nullptr) return static_cast<int>(matrix.columns);
    }
    return 0;
  }
};

// The arguments of a fused pass over jets, in which the parameters are constants.
struct JetPass {
  JetForm form;
  Components input;  // Equally wide. The value is present.
  InputMap map;
  // An ensemble's members have their parameters end to end, and equal shares of the rows in turn.
  int members = 1;
  View<const float> parameters;
  // Forward, the results. Backward, the gradient with respect to them, or the value's target.
  Components output;

  Loss loss = Loss::external;  // Any other is for one network's values alone.
  Components input_gradient;   // As wide as the input.
  float input_gradient_scale = 1;
  View<float> partials;  // Optional. Each holds every member's gradient, then the loss.

  constexpr i64 rows_each() const { return input.of[0].rows / members; }
  constexpr i64 partial_stride() const {
    return round_up(parameters.size() + 1, MlpShape::kPadding);
  }
};

}  // namespace smalt::nn
