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
  static constexpr int kWidest = round_up(max(Plan::kShape.width, kOutputs), 16);

 public:
  // A point on its way through the layers.
  struct Progress {
    int layer;  // The next one.
    float features[kFeatures];
    float values[kWidest];  // Those of the layer below, and in the end the outputs.
  };

  __attribute__((noinline)) static Floats<kOutputs> evaluate(detail::NetworkData data,
                                                             Floats<Plan::kInputs> point,
                                                             bool active) {
    Floats<kOutputs> outputs{};
    if (!active) return outputs;
    float features[kFeatures];
    float values[kWidest];
    Plan::encode(PointEncoder(data), point.value, features);
    run_layers(data.parameters, 0, features, values);
    // An input that is not finite spoils every output, even if no feature shows it.
    const float spoiled = zero_if_finite(point);
    for (int i = 0; i < kOutputs; ++i) outputs[i] = spoiled == 0 ? values[i] : spoiled;
    return outputs;
  }

  // The same in two steps, for a tuned evaluator, which may take some of the layers between them.
  // Their work is not inlined, so it costs that evaluator no registers.
  __attribute__((noinline)) static void start(detail::NetworkData data, Floats<Plan::kInputs> point,
                                              Progress& progress) {
    progress.layer = 0;
    Plan::encode(PointEncoder(data), point.value, progress.features);
    progress.features[0] += zero_if_finite(point);
  }

  static SMALT_INLINE Floats<kOutputs> finish(const detail::NetworkData& data, Progress& progress) {
    resume(data.parameters, progress);
    Floats<kOutputs> outputs;
    SMALT_UNROLL
    for (int i = 0; i < kOutputs; ++i) outputs[i] = progress.values[i];
    return outputs;
  }

 private:
  __attribute__((noinline)) static void resume(View<const float> parameters, Progress& progress) {
    run_layers(parameters, progress.layer, progress.features, progress.values);
  }

  static SMALT_INLINE void run_layers(View<const float> parameters, int first,
                                      const float* features, float* values) {
    static constexpr MlpShape kShape = Plan::kShape;
    float sums[kWidest];
    i64 weights = kShape.weight_offset(first);
    i64 biases = kShape.biases ? kShape.bias_offset(first) : 0;
    for (int layer = first; layer < kShape.layers(); ++layer) {
      const int units = kShape.units(layer);
      const int fan_in = kShape.fan_in(layer);
      const int units_below = kShape.units_below(layer);
      for (int unit = 0; unit < units; ++unit) {
        sums[unit] = kShape.biases ? parameters[biases + unit] : 0.F;
      }
      add_products(parameters, weights, fan_in, values, units_below, sums, units);
      add_products(parameters, weights + units_below, fan_in, features, fan_in - units_below, sums,
                   units);
      weights += kShape.fan_out(layer) * fan_in;
      biases += kShape.fan_out(layer);
      if (layer == kShape.hidden_layers) break;
      for (int unit = 0; unit < units; ++unit) {
        values[unit] = activate(kShape.activation, sums[unit] * Plan::kFrequency);
      }
    }
    for (int i = 0; i < kOutputs; ++i) {
      values[i] = activate(kShape.output_activation, sums[i]);
    }
  }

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
