// The gradient of a fused MLP's parameters, summed over one task's blocks in the scratchpad.
#pragma once

#include <algorithm>

#include "backends/cpu/linalg/block_gemm.hpp"
#include "backends/cpu/mlp/layout.hpp"
#include "backends/cpu/mlp/single_layer.hpp"

namespace smalt::cpu {

class GradientSums {
 public:
  GradientSums(const MlpTask& task, const MlpLayout& layout, float* scratch)
      : shape_(task.shape), layout_(layout), scratch_(scratch) {}

  void clear() const {
    std::fill(scratch_ + layout_.gradients, scratch_ + layout_.scratch_size, 0.F);
  }

  // `strips` are those of the values.
  void add_biases(const MlpLayout::Layer& layer, const Strips& deltas, int strips) const {
    for (int unit = 0; unit < layer.units; ++unit) {
      constexpr int kChains = kStripWidth / kLanes<float>;
      float* const total = scratch_ + layer.bias_gradient + unit * kLanes<float>;
      Vector<float> sums[kChains] = {load(total)};
      for (int strip = 0; strip < strips; ++strip) {
        SMALT_UNROLL
        for (int i = 0; i < kChains; ++i)
          sums[i] += load(deltas.at(unit, strip) + i * kLanes<float>);
      }
      SMALT_UNROLL
      for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
      store<float>(total, sums[0]);
    }
  }

  // += deltas * the transpose of `source`, summed over all their lines.
  void add(const Link& link, const Strips& deltas, const Strips& source, int strips,
           PrefetchQueue& upcoming) const {
    if (link.is_thin()) return add_thin(link, deltas, source, strips);
    const GemmFormat format = link.format;
    const int lines = strips * kStripWidth;
    const int outputs = padded_height(link.outputs);
    const int inputs = padded_height(link.inputs);
    const int words = strips_for(format.words(lines));
    const auto as_left = [&](const Strips& block, int rows) {
      if (!format.has_pairs()) return GemmOperand{block};
      const GemmOperand packed = dense_operand(scratch_ + layout_.staging[0], rows, words);
      pack_left(block, rows, lines, format, packed);
      return packed;
    };
    const GemmOperand right =
        dense_operand(scratch_ + layout_.staging[1], words * kStripWidth, strips_for(inputs));
    const GemmOperand untransposed = as_left(source, inputs);
    for (int plane = 0; plane < format.planes; ++plane) {
      transpose_strips(untransposed.plane(plane), inputs, words, right.plane(plane));
    }
    multiply({sums_of(link),
              as_left(deltas, outputs),
              right,
              outputs,
              strips_for(inputs),
              lines,
              format,
              true,
              {},
              &upcoming});
  }

  void add(const Link& link, const Strips& deltas, const SingleLayer& source) const {
    source.for_each_gradient(
        deltas, [&](i64 output, i64 input, float sum) { *lanes_of(link, output, input) += sum; });
  }

  // In the parameters' order.
  void write(float* partial) const {
    const int last = shape_.hidden_layers;
    const i64 end_of_outputs =
        shape_.weight_offset(last) + i64{shape_.outputs} * shape_.fan_in(last);
    std::fill(partial + end_of_outputs, partial + shape_.parameter_count(), 0.F);
    for (const MlpLayout::Layer& layer : layout_.layers) {
      for (const Link& link : layer.links) write_weights(link, link.in(partial));
      if (layer.is_biased) write_biases(layer, partial);
    }
  }

 private:
  static float sum_of_lanes(const float* lanes) {
    float sum = 0;
    for (int lane = 0; lane < kLanes<float>; ++lane) sum += lanes[lane];
    return sum;
  }

  Strips sums_of(const Link& link) const {
    return Strips::dense(scratch_ + link.gradient, padded_height(link.outputs));
  }
  float* lanes_of(const Link& thin, i64 output, i64 input) const {
    return scratch_ + thin.gradient + (output * padded_height(thin.inputs) + input) * kLanes<float>;
  }

  // Dot products along the lines, which need no transpose. Each row that is loaded serves a block
  // of them, whose sums also hide each other's latency.
  template <int Outputs, int Inputs>
  __attribute__((noinline)) void add_dots(const Link link, const Strips deltas, const Strips source,
                                          int strips) const {
    for (int output = 0; output < link.outputs; output += Outputs) {
      for (int input = 0; input < link.inputs; input += Inputs) {
        Vector<float> sums[Outputs * Inputs] = {};
        for (int strip = 0; strip < strips; ++strip) {
          const float* const left = deltas.at(output, strip);
          const float* const right = source.at(input, strip);
          SMALT_UNROLL
          for (int lane = 0; lane < kStripWidth; lane += kLanes<float>) {
            SMALT_UNROLL
            for (int i = 0; i < Outputs * Inputs; ++i) {
              sums[i] = multiply_add(load(left + i / Inputs * kStripWidth + lane),
                                     load(right + i % Inputs * kStripWidth + lane), sums[i]);
            }
          }
        }
        SMALT_UNROLL
        for (int i = 0; i < Outputs * Inputs; ++i) {
          float* const total = lanes_of(link, output + i / Inputs, input + i % Inputs);
          store<float>(total, load(total) + sums[i]);
        }
      }
    }
  }

  // The blocks may reach into the padding of the side that is not thin.
  void add_thin(const Link& link, const Strips& deltas, const Strips& source, int strips) const {
    if (link.inputs > kThinUnits) {
      link.outputs % 2 == 0 ? add_dots<2, 4>(link, deltas, source, strips)
                            : add_dots<1, 8>(link, deltas, source, strips);
    } else if (link.outputs > kThinUnits) {
      add_dots<8, 1>(link, deltas, source, strips);
    } else {
      add_dots<1, 1>(link, deltas, source, strips);
    }
  }

  void write_weights(const Link& link, const Matrix& to) const {
    if (!link.is_thin()) return store_strips(sums_of(link), to);
    for (int output = 0; output < link.outputs; ++output) {
      for (int input = 0; input < link.inputs; ++input) {
        to.store(output, input, sum_of_lanes(lanes_of(link, output, input)));
      }
    }
  }

  // And the weights of the inputs' padding.
  void write_biases(const MlpLayout::Layer& layer, float* partial) const {
    const Link& link = layer.links.back();
    const int padding = link.from_inputs ? shape_.inputs - link.inputs : 0;
    float* const biases = shape_.biases ? partial + shape_.bias_offset(link.layer) : nullptr;
    for (i64 unit = 0; unit < layer.units; ++unit) {
      const float sum = sum_of_lanes(scratch_ + layer.bias_gradient + unit * kLanes<float>);
      if (biases != nullptr) biases[unit] = sum;
      std::fill_n(partial + link.first + unit * link.pitch + link.inputs, padding,
                  sum * nn::InputMap::kPad);
    }
  }

  const nn::MlpShape& shape_;
  const MlpLayout& layout_;
  float* scratch_;
};

}  // namespace smalt::cpu
