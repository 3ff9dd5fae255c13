// The loss functions, element by element and before the division by the number of elements.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::nn {

enum class Loss : u8 {
  l2,
  relative_l2,
  relative_l2_luminance,
  l1,
  relative_l1,
  mape,
  smape,
  cross_entropy,
  variance,
  huber,
  // The caller has its own loss, and gives its gradient in the target's place.
  external,
};

struct LossTerm {
  float value;
  float gradient;  // With respect to the prediction; denominators count as constants.
};

// `prediction(c)` is a row's output number c.
template <class Prediction>
SMALT_INLINE float luminance(int outputs, const Prediction& prediction) {
  const auto channel = [&](int c) {
    return outputs >= 6 ? prediction(c) + prediction(c + 3) : prediction(c);
  };
  return 0.299F * channel(0) + 0.587F * channel(1) + 0.114F * channel(2);
}

// Only relative_l2_luminance reads `row_luminance`.
SMALT_INLINE LossTerm loss_term(Loss kind, float prediction, float target, float row_luminance) {
  constexpr float kFloor = 0.01F;
  const float error = prediction - target;
  const auto squared = [&](float weight) {
    return LossTerm{error * error * weight, 2 * error * weight};
  };
  const auto absolute = [&](float weight) {
    return LossTerm{abs(error) * weight, copysign(weight, error)};
  };
  switch (kind) {
    case Loss::l2: return squared(1);
    case Loss::relative_l2: return squared(1 / (prediction * prediction + kFloor));
    case Loss::relative_l2_luminance: return squared(1 / (row_luminance * row_luminance + kFloor));
    case Loss::l1: return absolute(1);
    case Loss::relative_l1: return absolute(1 / (abs(prediction) + kFloor));
    case Loss::mape: return absolute(1 / (abs(target) + kFloor));
    case Loss::smape: return absolute(1 / (0.5F * (abs(prediction) + abs(target)) + kFloor));
    case Loss::cross_entropy: return {-target * log(prediction), -target / prediction};
    case Loss::variance: {
      const float ratio = target / prediction;
      return {target * ratio - target * target, -ratio * ratio};
    }
    case Loss::huber: {
      // instant-ngp's scaling, which makes it L2 up to the knee.
      constexpr float kKnee = 0.1F;
      const float near = clamp(error, -kKnee, kKnee);
      return {near * (2 * error - near), 2 * near};
    }
    case Loss::external: break;
  }
  // The value says only whether the inputs were finite.
  return {0 * prediction * target, target};
}

}  // namespace smalt::nn
