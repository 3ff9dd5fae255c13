// What every implementation of the MLP is given.
#pragma once

#include "kernels/nn/activation.hpp"
#include "kernels/nn/loss.hpp"
#include "kernels/nn/range.hpp"

namespace smalt::nn {

// The parameters are each layer's row-major (fan_out x fan_in) matrix, then any biases. A matrix's
// columns are the units of the layer below, then the network's inputs if the layer reads those.
struct MlpShape {
  static constexpr int kPadding = 16;
  static constexpr int kMaxListed = 63;  // Hidden layers, with skips or with widths that differ.

  int inputs = 0;  // Padded.
  int width = 0;   // Of the widest hidden layer.
  int hidden_layers = 0;
  int outputs = 0;  // Not padded, though the last matrix is.
  Activation activation = Activation::relu;
  Activation output_activation = Activation::none;
  bool biases = false;
  DType precision = DType::float32;  // Of the weights and activations that enter products.
  u64 skips = 0;                     // Bit l is set if layer l > 0 also reads the inputs.
  u16 widths[kMaxListed] = {};       // All zero if every hidden layer has `width`.

  // Whether it is a plain chain of hidden layers of one width.
  constexpr bool is_uniform() const { return skips == 0 && widths[0] == 0; }
  constexpr int layers() const { return hidden_layers + 1; }
  constexpr int units(int layer) const {
    if (layer == hidden_layers) return outputs;
    return widths[0] == 0 ? width : widths[layer];
  }
  constexpr int units_below(int layer) const { return layer == 0 ? 0 : units(layer - 1); }
  constexpr bool reads_inputs(int layer) const {
    return layer == 0 || (layer <= kMaxListed && (skips >> layer & 1) != 0);
  }
  constexpr int fan_in(int layer) const {
    return units_below(layer) + (reads_inputs(layer) ? inputs : 0);
  }
  constexpr int fan_out(int layer) const {
    return layer == hidden_layers ? round_up(outputs, kPadding) : units(layer);
  }
  // If so, every row of every matrix starts at such a multiple too.
  constexpr bool widths_are_multiples_of(int factor) const {
    for (int layer = 0; layer < hidden_layers; ++layer) {
      if (units(layer) % factor != 0) return false;
    }
    return true;
  }
  constexpr Activation activation_of(int layer) const {
    return layer == hidden_layers ? output_activation : activation;
  }

  // For tuned kernels, which fill a width such as 50 with zeros.
  constexpr int padded_in(int layer) const { return round_up(fan_in(layer), kPadding); }
  constexpr int padded_out(int layer) const { return round_up(fan_out(layer), kPadding); }

  constexpr i64 weight_offset(int layer) const {
    i64 offset = 0;
    for (int earlier = 0; earlier < layer; ++earlier) {
      offset += i64{fan_out(earlier)} * fan_in(earlier);
    }
    return offset;
  }
  constexpr i64 bias_offset(int layer) const {
    i64 offset = weight_offset(layers());
    for (int earlier = 0; earlier < layer; ++earlier) offset += fan_out(earlier);
    return offset;
  }
  constexpr i64 parameter_count() const { return bias_offset(biases ? layers() : 0); }

  // A partial sum covers some of the rows: the gradient, then the loss, then padding.
  constexpr i64 partial_stride() const { return round_up(parameter_count() + 1, kPadding); }
};

// The Identity encoding, which the MLP applies as it loads: scale and offset, then pad with ones.
struct InputMap {
  static constexpr float kPad = 1;

  float scale = 1;
  float offset = 0;

  constexpr bool is_identity() const { return scale == 1 && offset == 0; }
  template <class Real>
  SMALT_INLINE Real operator()(Real x) const {
    return x * scale + offset;
  }
};

// How a fused float16 kernel looks out for inputs that it would flush.
enum class TinyInputs : u8 {
  ignored,  // They are float16 already.
  by_row,
  // Beside the padding's ones they matter only to their weights' gradients, if all rows have them.
  together,
};

constexpr TinyInputs tiny_inputs(const MlpShape& shape, i64 columns, DType dtype, bool mapped) {
  if (shape.precision != DType::float16 || (dtype == DType::float16 && !mapped)) {
    return TinyInputs::ignored;
  }
  return columns == shape.inputs ? TinyInputs::by_row : TinyInputs::together;
}

// The arguments of a fused pass. Absent matrices have a null pointer.
struct MlpPass {
  Matrix input;
  InputMap map;
  View<const float> parameters;
  Matrix output;  // Forward passes only.

  Matrix target;
  Loss loss = Loss::external;
  Matrix input_gradient;  // Optional; as wide as the input.
  float input_gradient_scale = 1;
  View<float> partials;  // Optional; see MlpShape::partial_stride.
  Matrix overflow;       // Optional. Where a float16 input is infinite, this has its true value.
};

}  // namespace smalt::nn
