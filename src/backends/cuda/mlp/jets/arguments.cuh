// What the kernel over jets is given, and the packing of its weights.
#pragma once

#include "backends/cuda/mlp/jets/plan.cuh"

namespace smalt::cuda {

// With its type as a constant.
SMALT_INLINE Matrix matrix_of(const nn::Components& array, ComponentTypes types, int c) {
  Matrix matrix = array.of[c];
  matrix.dtype = types.type(c);
  return matrix;
}

// Lays out every member's weights as JetPlan::packed_matrix() says, rounded and padded with zeros.
struct PackJetWeights {
  static constexpr const char* kHeader = "backends/cuda/mlp/jets/arguments.cuh";
  static constexpr const char* kVariant = "tf32";

  JetPlan plan;
  int floats_each;
  int parameters_each;
  int first_bias;
  View<const float> parameters;
  View<float> packed;

  void operator()(Group& group) const {
    for (const i64 item : group.items(packed.size())) fill(item);
  }

  SMALT_INLINE void fill(i64 item) const {
    const i64 member = item / floats_each;
    const int at = static_cast<int>(item - member * floats_each);
    LayerOffsets start{.biases = first_bias};
    int layer = 0;
    while (at >= start.packed + plan.sizes(layer).packed) start.add(plan.sizes(layer++), 1);
    packed[item] = value(parameters.slice(member * parameters_each, parameters_each), layer, start,
                         at - start.packed);
  }

 private:
  float value(View<const float> own, int layer, const LayerOffsets& start, int at) const {
    const nn::MlpShape& shape = plan.shape;
    if (at < plan.out(layer)) {
      return shape.biases && at < shape.units(layer) ? own[start.biases + at] : 0.F;
    }
    const bool transposed = at >= plan.packed_matrix(layer, false, true);
    const bool of_inputs = at >= plan.packed_matrix(layer, true, transposed);
    at -= plan.packed_matrix(layer, of_inputs, transposed);
    // From the outside in: a band, 16 along the sum, 8 of those, a lane, and its four values. The
    // fragment's rows g and g + 8 are the band's units 2g and 2g + 1.
    const int columns = of_inputs ? plan.inputs() : plan.below(layer);
    const int steps = (transposed ? plan.out(layer) : columns) / 16;
    const int lane = at / 4 % 32;
    const int outer = at / 256 / steps * 16 + lane / 4 * 2 + at % 2;
    const int inner = at / 256 % steps * 16 + at / 128 % 2 * 8 + at / 2 % 2 * 4 + lane % 4;
    const int unit = transposed ? inner : outer;
    const int column = transposed ? outer : inner;
    if (unit >= shape.units(layer)) return 0;
    if (column >= (of_inputs ? shape.inputs : shape.units_below(layer))) return 0;
    const int first = start.weights + (of_inputs ? shape.units_below(layer) : 0);
    return nn::round_digits(shape.precision, own[first + unit * shape.fan_in(layer) + column]);
  }
};

// If any word of `strayed` is set, the total of one set of partial sums replaces another set.
struct ReplacePartials {
  static constexpr const char* kHeader = "backends/cuda/mlp/jets/arguments.cuh";

  View<const u32> strayed;
  View<const float> from;
  View<float> to;
  i64 stride;

  void operator()(Group& group) const {
    u32 any = 0;
    for (i64 i = 0; i < strayed.size(); ++i) any |= strayed[i];
    for (const i64 item : group.items(any != 0 ? to.size() : 0)) {
      float total = 0;
      for (i64 at = item; item < stride && at < from.size(); at += stride) total += from[at];
      to[item] = total;
    }
  }
};

struct JetArguments {
  nn::JetPass pass;
  PackJetWeights weights;
  float* sums;  // Each block's hidden sums, kept from the forward pass for the backward.
  i64 partial_stride;

  // Only if the plan redoes another's pass.
  View<const u32> strayed;
  Matrix overflow;  // As in nn::MlpPass.
};

}  // namespace smalt::cuda
