// The weights as the CPU's fused MLP reads them: rounded, padded, and once for each direction.
#pragma once

#include "backends/cpu/mlp/layout.hpp"

namespace smalt::cpu {

// One plane of pairs is rounded as it is packed.
inline void round_for(GemmFormat format, DType precision, float* values, i64 count) {
  if (!format.has_pairs() || format.is_split()) round_all_digits(precision, values, count);
}

// The groups share each matrix of each member of an ensemble, 16 rows at a time.
struct PackWeights {
  static constexpr const char* kVariant = "fused";

  MlpTask task;
  View<const float> parameters;
  float* packed;
  int members;

  void operator()(Group& group) const {
    const MlpLayout layout(task);
    i64 turn = 0;
    const auto is_mine = [&] { return turn++ % group.count() == group.index(); };
    for (i64 member = 0; member < members; ++member) {
      const float* const from = parameters.data() + member * (parameters.size() / members);
      float* const to = packed + member * layout.packed_size;
      for (const MlpLayout::Layer& layer : layout.layers) {
        if (layer.is_biased && is_mine()) pack_biases(layer, from, to + layer.biases);
      }
      for (const Link& link : layout.links) {
        for (const Direction way : {kForward, kReverse}) {
          if (way == kReverse && !task.backward) continue;
          const Matrix matrix = way == kForward ? link.in(from) : link.in(from).transposed();
          for (i64 top = 0; top < matrix.rows; top += kStripWidth) {
            if (!is_mine()) continue;
            pack_rows(matrix.row_range(top, min(matrix.rows - top, i64{kStripWidth})), link.format,
                      link.left_operand(to, way).from(top, 0));
          }
        }
      }
    }
  }

 private:
  void pack_rows(const Matrix& rows, GemmFormat format, const GemmOperand& to) const {
    const DType precision = task.shape.precision;
    if (!format.has_pairs()) {
      load_strips(rows, to.first, kStripWidth);
      return round_for(format, precision, to.first.words, kStripWidth * to.first.pitch);
    }
    constexpr i64 kColumns = 256;
    alignas(kVectorBytes) float staged[kStripWidth * kColumns];
    const Strips floats = Strips::dense(staged, kStripWidth);
    for (i64 k = 0; k < rows.columns; k += kColumns) {
      const auto depth = static_cast<int>(min(rows.columns - k, kColumns));
      load_strips(rows.column_range(k, depth), floats, kStripWidth);
      round_for(format, precision, staged, floats.stride * strips_for(depth));
      pack_left(floats, kStripWidth, depth, format, to.from(0, k / 2 / kStripWidth));
    }
  }

  // With the weights of the inputs' padding.
  void pack_biases(const MlpLayout::Layer& layer, const float* from, float* to) const {
    const nn::MlpShape& shape = task.shape;
    const Link& link = layer.links.back();
    const int padding = link.from_inputs ? shape.inputs - link.inputs : 0;
    const float* const biases = shape.biases ? from + shape.bias_offset(link.layer) : nullptr;
    std::fill_n(to, padded_height(layer.units), 0.F);
    for (i64 unit = 0; unit < layer.units; ++unit) {
      if (biases != nullptr) to[unit] = biases[unit];
      const float* const weights = from + link.first + unit * link.pitch + link.inputs;
      for (int i = 0; i < padding; ++i) {
        to[unit] += nn::round_digits(shape.precision, weights[i]) * nn::InputMap::kPad;
      }
    }
  }
};

}  // namespace smalt::cpu
