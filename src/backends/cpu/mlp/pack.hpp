// The weights as the CPU's fused MLPs read them: rounded, padded, and once for each direction.
#pragma once

#include <vector>

#include "backends/cpu/simd/block.hpp"
#include "backends/cpu/simd/pairs.hpp"
#include "kernels/nn/mlp.hpp"

namespace smalt::cpu {

// The padded matrices of all the layers, one after another.
inline i64 padded_offset(const nn::MlpShape& shape, int layer) {
  i64 offset = 0;
  for (int i = 0; i < layer; ++i) offset += i64{shape.padded_in(i)} * shape.padded_out(i);
  return offset;
}

inline void pack_pairs([[maybe_unused]] const Block block,
                       [[maybe_unused]] const GemmOperand operand) {
#ifdef __AVX512BF16__
  for (int row = 0; row < block.rows; row += 2) {
    for (int column = 0; column < block.columns; column += kLanes<float>) {
      store_pairs<1>(operand, block.columns, i64{row} * block.columns, column,
                     {load(block.row(row) + column)}, {load(block.row(row + 1) + column)});
    }
  }
#endif
}

// Rounds to the digits of `precision`, but keeps float32's range.
inline void round_block_digits(const Block& block, DType precision) {
  if (precision == DType::float32) return;
  with_float_type(precision, [&]<class T>(T) {
    for (int i = 0, end = block.size(); i < end; ++i) {
      block.values[i] = nn::round_digits(dtype_of<T>, block.values[i]);
    }
  });
}

// Each task lays out one layer's weights as a right operand: for the forward pass if it is even.
struct PackWeights {
  static constexpr const char* kVariant = "fused";

  nn::MlpShape shape;
  bool pairs;
  const float* parameters;
  float* packed[2];  // The second is null if there will be no backward pass.
  bool keeps_range = false;
  int members = 1;  // Of an ensemble, whose weights are end to end.

  void operator()(Group& group) const {
    for (const i64 task : group.tasks(i64{members} * 2 * shape.layers())) {
      if (packed[task % 2] == nullptr) continue;
      const auto layer = static_cast<int>(task / 2 % shape.layers());
      const i64 member = task / 2 / shape.layers();
      const float* own = parameters + member * shape.parameter_count();
      Matrix weights = Matrix::row_major(own + shape.weight_offset(layer), shape.fan_out(layer),
                                         shape.fan_in(layer));
      if (task % 2 == 0) weights = weights.transposed();
      pack(weights, packed[task % 2] + member * padded_offset(shape, shape.layers()) +
                        padded_offset(shape, layer));
    }
  }

 private:
  void pack(const Matrix& weights, float* to) const {
    constexpr int kStrip = 16;
    const auto columns = static_cast<int>(round_up(weights.columns, 16));
    std::vector<float> staging(2 * kStrip * columns);
    for (i64 first = 0; first < weights.rows; first += kStrip) {
      const Block strip{pairs ? staging.data() : to + first * columns, kStrip, columns};
      load_block(weights.row_range(first, min(weights.rows - first, i64{kStrip})), strip, 0);
      if (pairs) {
        pack_pairs(strip, {strip.row(kStrip), to + first / 2 * columns});
      } else if (keeps_range) {
        round_block_digits(strip, shape.precision);
      } else {
        round_block(strip, shape.precision);
      }
    }
  }
};

}  // namespace smalt::cpu
