// The fused MLP's arguments and weights, and the pieces in which it handles a block of rows.
#pragma once

#include "backends/sycl/linalg/product.hpp"
#include "kernels/nn/mlp.hpp"

namespace smalt::intel {

// An MlpShape that is uniform, without its list of widths. An index into that would make every
// member keep all of a kernel's arguments on its stack.
struct UniformShape {
  int inputs;
  int width;
  int hidden_layers;
  int outputs;
  nn::Activation activation;
  nn::Activation output_activation;
  bool biases;
  DType precision;
  i64 first_bias;
  i64 parameter_count;
  i64 partial_stride;

  static UniformShape of(const nn::MlpShape& shape) {
    return {shape.inputs,          shape.width,
            shape.hidden_layers,   shape.outputs,
            shape.activation,      shape.output_activation,
            shape.biases,          shape.precision,
            shape.bias_offset(0),  shape.parameter_count(),
            shape.partial_stride()};
  }

  constexpr int layers() const { return hidden_layers + 1; }
  constexpr int fan_in(int layer) const { return layer == 0 ? inputs : width; }
  constexpr int fan_out(int layer) const {
    return layer == hidden_layers ? round_up(outputs, nn::MlpShape::kPadding) : width;
  }
  constexpr int padded_in(int layer) const { return round_up(fan_in(layer), kStrip); }
  constexpr int padded_out(int layer) const { return round_up(fan_out(layer), kStrip); }
  constexpr nn::Activation activation_of(int layer) const {
    return layer == hidden_layers ? output_activation : activation;
  }
  constexpr i64 weight_offset(int layer) const {
    return layer == 0 ? 0 : i64{width} * (inputs + (layer - 1) * width);
  }
  constexpr i64 bias_offset(int layer) const { return first_bias + layer * width; }

  // Packed weights give every layer the same room.
  constexpr int widest() const {
    return max(max(inputs, padded_out(0)), round_up(outputs, kStrip));
  }
  constexpr int layer_size() const { return widest() * widest(); }
};

// NaN if `precision` cannot hold it; see range.hpp.
SMALT_INLINE float held_or_nan(DType precision, float value) {
  const float limit = precision == DType::float16 ? 65520.F : infinity<float>();
  return abs(value) < limit ? value : nn::quiet_nan();
}

// Rounds and pads every layer's matrix, as the right operand of each direction's product.
struct PackWeights {
  static constexpr const char* kVariant = "fused";

  UniformShape shape;
  View<const float> parameters;
  View<u16> forward;
  View<u16> backward;  // Optional.

  void operator()(Group& group) const {
    for (int layer = 0; layer < shape.layers(); ++layer) {
      const int inputs = shape.padded_in(layer);
      const int outputs = shape.padded_out(layer);
      const i64 offset = shape.weight_offset(layer);
      const i64 start = i64{layer} * shape.layer_size();
      for (const i64 cell : group.items(inputs * outputs)) {
        const int out = static_cast<int>(cell) / inputs;
        const int in = static_cast<int>(cell) % inputs;
        const bool real = out < shape.fan_out(layer) && in < shape.fan_in(layer);
        const float exact = real ? parameters[offset + out * shape.fan_in(layer) + in] : 0.F;
        const u16 weight = narrow(shape.precision, held_or_nan(shape.precision, exact));
        *Pairs{&forward[start], inputs}.at(in, out) = weight;
        if (!backward.empty()) *Pairs{&backward[start], outputs}.at(out, in) = weight;
      }
    }
  }
};

struct MlpArguments {
  UniformShape shape;
  nn::MlpPass pass;
  int row_bits;  // A block has 2^row_bits rows.
  nn::TinyInputs tiny_inputs;
  View<u16> forward_weights;
  View<u32> strayed;  // Whether each group met a row that must be redone in float32.

  // For a backward pass. All but the weights hold a part for each group, which stays in cache.
  View<u16> backward_weights;
  View<u16> inputs;      // Of each layer, as right operands.
  View<u16> transposed;  // One layer's deltas, as a left operand.
  View<float> slopes;    // Of each layer that `keeps_slopes`.
  View<u8> masks;        // Of each layer that `is_rectified`: a patch's slopes, as bits.

  constexpr int block_rows() const { return 1 << row_bits; }
  constexpr int block_size() const { return shape.widest() << row_bits; }
  constexpr int transposed_rows() const { return round_up(shape.widest(), kTileRows); }
  // Sums, the left operand, and a luminance for each row.
  constexpr i64 scratch_bytes() const { return 6 * i64{block_size()} + 4 * block_rows(); }

  // The usual activation, which is applied as the next layer's input is rounded.
  constexpr bool is_rectified(int layer) const {
    return layer < shape.hidden_layers && shape.activation == nn::Activation::relu;
  }
  constexpr bool keeps_slopes(int layer) const {
    return !is_rectified(layer) && shape.activation_of(layer) != nn::Activation::none;
  }
};

// Two rows of four columns: the least that makes whole words in every form of operand.
class Patch {
 public:
  static constexpr int kColumns = 4;
  static constexpr int kSize = 2 * kColumns;

  SMALT_INLINE Patch(Strips<float> source, int row, int column) : row_(row), column_(column) {
    SMALT_UNROLL
    for (int i = 0; i < 2; ++i) rows_[i] = *reinterpret_cast<Floats*>(source.at(row + i, column));
  }

  // Replaces each value by change(value, row, column, its number within the patch).
  template <class Change>
  SMALT_INLINE void transform(const Change& change) {
    SMALT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      float& value = rows_[i / kColumns].of[i % kColumns];
      value = change(value, row_ + i / kColumns, column_ + i % kColumns, i);
    }
  }

  SMALT_INLINE void store(Strips<float> to) const {
    SMALT_UNROLL
    for (int i = 0; i < 2; ++i) *reinterpret_cast<Floats*>(to.at(row_ + i, column_)) = rows_[i];
  }

  // The operands with a null pointer are left out.
  SMALT_INLINE void round(DType precision, Strips<u16> left, Pairs right,
                          Strips<u16> transposed) const {
    u32 bits[2][kColumns];
    Words<kColumns> pairs;
    SMALT_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      bits[0][i] = narrow(precision, rows_[0].of[i]);
      bits[1][i] = narrow(precision, rows_[1].of[i]);
      pairs.of[i] = bits[0][i] | bits[1][i] << 16;
    }
    SMALT_UNROLL
    for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<Words<2>*>(left.at(row_ + i, column_)) = {bits[i][0] | bits[i][1] << 16,
                                                                  bits[i][2] | bits[i][3] << 16};
    }
    if (right.values != nullptr) *reinterpret_cast<Words<4>*>(right.at(row_, column_)) = pairs;
    if (transposed.values == nullptr) return;
    SMALT_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      *reinterpret_cast<u32*>(transposed.at(column_ + i, row_)) = pairs.of[i];
    }
  }

 private:
  struct alignas(16) Floats {
    float of[kColumns];
  };
  template <int Count>
  struct alignas(4 * Count) Words {
    u32 of[Count];
  };

  int row_;
  int column_;
  Floats rows_[2];
};

}  // namespace smalt::intel
