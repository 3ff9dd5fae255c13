// A network for one point at a time, in float32, straight from the model's parameters.
#pragma once

#include "kernels/in_kernel/encoder.hpp"

namespace smalt::nn {

// Zero, or NaN if a value is not finite.
template <int Count>
SMALT_INLINE float zero_if_finite(const Floats<Count>& values) {
  float zero = 0;
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) zero = multiply_add(values[i], 0.F, zero);
  return zero;
}

template <class Plan>
class PortableEvaluator {
  static constexpr int kFeatures = Plan::kShape.inputs;
  static constexpr int kOutputs = Plan::kShape.outputs;
  static constexpr int kWidest = max(Plan::kShape.width, kOutputs);

 public:
  // Not inlined, so that its arrays cost a tuned evaluator nothing until it calls this.
  __attribute__((noinline)) static Floats<kOutputs> evaluate(detail::NetworkData data,
                                                             Floats<Plan::kInputs> point,
                                                             bool active) {
    static constexpr MlpShape kShape = Plan::kShape;
    constexpr i64 kFirstBias = kShape.bias_offset(0);
    Floats<kOutputs> outputs{};
    if (!active) return outputs;
    float features[kFeatures];
    Plan::encode(PointEncoder(data), point.value, features);

    float below[kWidest];
    float sums[kWidest];
    i64 weights = 0;
    i64 biases = kFirstBias;
    for (int layer = 0; layer < kShape.layers(); ++layer) {
      const int units = kShape.units(layer);
      const int fan_in = kShape.fan_in(layer);
      const int units_below = kShape.units_below(layer);
      for (int unit = 0; unit < units; ++unit) {
        sums[unit] = kShape.biases ? data.parameters[biases + unit] : 0.F;
      }
      add_products(data.parameters, weights, fan_in, below, units_below, sums, units);
      add_products(data.parameters, weights + units_below, fan_in, features, fan_in - units_below,
                   sums, units);
      weights += kShape.fan_out(layer) * fan_in;
      biases += kShape.fan_out(layer);
      if (layer == kShape.hidden_layers) break;
      for (int unit = 0; unit < units; ++unit) {
        below[unit] = activate(kShape.activation, sums[unit] * Plan::kFrequency);
      }
    }
    // An input that is not finite spoils every output, even if no feature shows it.
    const float spoiled = zero_if_finite(point);
    for (int i = 0; i < kOutputs; ++i) {
      outputs[i] = activate(kShape.output_activation, sums[i] + spoiled);
    }
    return outputs;
  }

 private:
  // sums += W x, for a W of `units` x `count` whose rows are `pitch` apart. A CPU sums each row in
  // several lanes, which become one vector.
  static SMALT_INLINE void add_products(View<const float> parameters, i64 first, int pitch,
                                        const float* x, int count, float* sums, int units) {
    constexpr int kLanes = target::Member::kSerial ? 8 : 1;
    const int in_lanes = count / kLanes * kLanes;
    for (int unit = 0; unit < units && count > 0; ++unit) {
      const View<const float> row = parameters.slice(first + unit * pitch, count);
      float lanes[kLanes] = {};
      for (int i = 0; i < in_lanes; i += kLanes) {
#ifndef __CUDACC__
#pragma GCC unroll 1  // Unrolled first, it would not become a vector.
#endif
        for (int j = 0; j < kLanes; ++j) lanes[j] = multiply_add(row[i + j], x[i + j], lanes[j]);
      }
      for (int half = kLanes / 2; half > 0; half /= 2) {
        for (int j = 0; j < half; ++j) lanes[j] += lanes[j + half];
      }
      float sum = lanes[0];
      for (int i = in_lanes; i < count; ++i) sum = multiply_add(row[i], x[i], sum);
      sums[unit] += sum;
    }
  }
};

}  // namespace smalt::nn
