// Kernels for what a caller may steer in a model's step: the loss's weights, and the levels in use.
#pragma once

#include "kernels/nn/loss.hpp"

namespace smalt::nn {

// The weighted loss of a batch and its gradient. Group g writes its part of the loss to
// losses[g * loss_stride].
struct WeighLoss {
  static constexpr const char* kHeader = "kernels/nn/steering.hpp";

  Loss loss;
  Matrix outputs;
  Matrix target;
  Matrix weights;
  Matrix gradient;
  View<float> losses;
  i64 loss_stride;

  void operator()(Group& group) const {
    const int columns = static_cast<int>(outputs.columns);
    float total = 0;
    for (const i64 item : group.items(outputs.rows * columns)) {
      const i64 row = item / columns;
      const i64 column = item % columns;
      const auto output = [&](i64 which) { return outputs.load(row, which); };
      const float brightness = loss == Loss::relative_l2_luminance ? luminance(columns, output) : 0;
      const LossTerm term = loss_term(loss, output(column), target.load(row, column), brightness);
      const float weight = weights.load(row, column);
      // At a weight of zero the term may be NaN.
      gradient.store(row, column, weight == 0 ? 0 : weight * term.gradient);
      total += weight == 0 ? 0 : weight * term.value;
    }
    total = group.sum(total);
    if (group.rank() == 0) losses[group.index() * loss_stride] = total;
  }
};

// Zeroes a grid's features, or their gradients, from a level that the device holds. NaN stays,
// since it tells of an input that is not finite.
struct MaskLevels {
  static constexpr const char* kHeader = "kernels/nn/steering.hpp";

  Matrix values;
  View<const i32> level_limit;
  int features;

  void operator()(Group& group) const {
    const i32 levels = level_limit[0];
    for (i64 column = i64{levels} * features; column < values.columns; ++column) {
      for (const i64 row : group.items(values.rows)) {
        if (!is_nan(values.load(row, column))) values.store(row, column, 0);
      }
    }
  }
};

}  // namespace smalt::nn
