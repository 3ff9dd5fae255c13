// Kernels that treat each element of a matrix of jets alone.
#pragma once

#include "kernels/nn/mlp.hpp"
#include "kernels/nn/planes.hpp"

namespace smalt::nn {

// A matrix of fewer than 2^31 elements, walked in the order of its memory.
struct Extent {
  int rows = 0;
  int columns = 0;
  bool column_major = false;

  static Extent of(const Matrix& matrix) {
    return {static_cast<int>(matrix.rows), static_cast<int>(matrix.columns),
            matrix.row_stride < matrix.column_stride};
  }
  constexpr i64 size() const { return i64{rows} * columns; }

  template <class Visit>
  SMALT_INLINE void for_each(const Group& group, const Visit& visit) const {
    const u32 inner = column_major ? rows : columns;
    for (const i64 item : group.items(size())) {
      const i64 slow = static_cast<u32>(item) / inner;
      const i64 fast = static_cast<u32>(item) % inner;
      visit(column_major ? fast : slow, column_major ? slow : fast);
    }
  }
};

// Derivatives keep float32's precision.
SMALT_INLINE float round_primal(DType precision, float x) { return round_digits(precision, x); }
template <class Real>
SMALT_INLINE Dual<Real> round_primal(DType precision, Dual<Real> x) {
  return {round_primal(precision, x.value), x.slope};
}

// to = map(from), rounded, and NaN where that is infinite. Columns that `from` lacks are `pad`, so
// it also copies and fills.
struct MapColumns {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  Matrix from;
  Matrix to;
  InputMap map;
  float pad = 0;
  DType precision = DType::float32;

  void operator()(Group& group) const {
    Extent::of(to).for_each(group, [&](i64 row, i64 column) {
      const float value = column < from.columns ? map(from.load(row, column)) : pad;
      to.store(row, column, round_digits(precision, finite_or_nan(value)));
    });
  }
};

// Completes a float32 matrix that has only the values which were too large for its float16 twin.
struct FillInOverflow {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  Matrix narrow;
  Matrix overflow;

  void operator()(Group& group) const {
    Extent::of(overflow).for_each(group, [&](i64 row, i64 column) {
      const float value = narrow.load(row, column);
      if (abs(value) != infinity<float>()) overflow.store(row, column, value);
    });
  }
};

// Copies the first `length` of every `stride` values, which are the parameters of one MLP or of
// several, or their gradients. Those of hidden layers are multiplied by `factor`.
struct ScaleHiddenLayers {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  View<const float> from;
  View<float> to;
  i64 length;
  i64 stride;
  i64 parameters;  // Of one MLP.
  i64 end_of_weights;
  i64 first_bias;
  i64 end_of_biases;
  float factor;

  void operator()(Group& group) const {
    for (const i64 i : group.items(to.size())) {
      const i64 within = i % stride;
      if (within >= length) continue;
      const i64 at = within < parameters ? within : within % parameters;
      const bool hidden = at < end_of_weights || (first_bias <= at && at < end_of_biases);
      to[i] = from[i] * (hidden ? factor : 1.F);
    }
  }
};

// Fills with NaN each row of `output` whose row of `input` is not all finite.
struct SpoilRows {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  Matrix input;
  Matrix output;

  void operator()(Group& group) const {
    for (const i64 row : group.items(input.rows)) {
      bool finite = true;
      for (i64 column = 0; column < input.columns; ++column) {
        finite &= is_finite(input.load(row, column));
      }
      for (i64 column = 0; !finite && column < output.columns; ++column) {
        output.store(row, column, quiet_nan());
      }
    }
  }
};

template <int Order>
struct Activate {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  Extent extent;
  Activation kind;
  DType precision;
  Planes sums;
  Planes activations;

  void operator()(Group& group) const {
    extent.for_each(group, [&](i64 row, i64 column) {
      const Jet<Order> value = activate(kind, sums.load<Order>(row, column));
      activations.store(row, column, round_primal(precision, value));
    });
  }
};

// deltas = gradients * the activation's slope. They may be the same arrays.
template <int Order>
struct ApplySlopes {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  Extent extent;
  Activation kind;
  Planes sums;
  Planes gradients;
  Planes deltas;

  void operator()(Group& group) const {
    extent.for_each(group, [&](i64 row, i64 column) {
      const Jet<Order> slope = activate_with_slope(kind, sums.load<Order>(row, column)).slope;
      deltas.store(row, column, gradients.load<Order>(row, column) * slope);
    });
  }
};

// result = first + second, or first * second. The result may be either of them.
template <int Order>
struct Combine {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  Extent extent;
  bool multiply;
  Planes first;
  Planes second;
  Planes result;

  void operator()(Group& group) const {
    extent.for_each(group, [&](i64 row, i64 column) {
      const Jet<Order> a = first.load<Order>(row, column);
      const Jet<Order> b = second.load<Order>(row, column);
      result.store(row, column, multiply ? a * b : a + b);
    });
  }
};

// Group g takes an equal part of the rows, and adds its loss to losses[g * loss_stride].
struct EvaluateLoss {
  static constexpr const char* kHeader = "kernels/nn/elementwise.hpp";

  Loss loss;
  Activation activation;
  Matrix sums;
  Matrix target;
  Matrix deltas;
  View<float> losses;
  i64 loss_stride;

  void operator()(Group& group) const {
    const i64 share = ceil_div(sums.rows, group.count());
    const i64 first = group.index() * share;
    const int outputs = static_cast<int>(sums.columns);
    float total = 0;
    for (const i64 item : group.each(clamp(sums.rows - first, i64{0}, share) * outputs)) {
      const i64 row = first + item / outputs;
      const i64 column = item % outputs;
      const auto output = [&](i64 which) {
        return activate_with_slope(activation, sums.load(row, which));
      };
      const float brightness = loss == Loss::relative_l2_luminance
                                   ? luminance(outputs, [&](int c) { return output(c).value; })
                                   : 0;
      const Dual<float> y = output(column);
      const LossTerm term = loss_term(loss, y.value, target.load(row, column), brightness);
      deltas.store(row, column, term.gradient * y.slope);
      total += term.value;
    }
    total = group.sum(total);
    if (group.rank() == 0) losses[group.index() * loss_stride] += total;
  }
};

}  // namespace smalt::nn
