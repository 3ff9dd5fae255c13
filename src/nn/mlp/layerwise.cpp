// The MLP as a sequence of portable launches, over chunks of rows that bound the workspace.
//
// Products are linear in each operand, so component s of a product of jets is the sum, over the
// subsets t of s, of (component t) x (component s without t).
#include <algorithm>
#include <cmath>

#include "kernels/nn/elementwise.hpp"
#include "linalg/gemm.hpp"
#include "nn/mlp/mlp.hpp"

namespace smalt::nn {
namespace {

class Layerwise {
 public:
  Layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call)
      : workspace_(workspace),
        shape_(shape),
        call_(call),
        planes_(1 << call.inputs.order),
        weights_(call.inputs.parameters) {
    if (shape.precision != DType::float32) round_weights();
    if (shape.biases) {
      one_ = workspace.matrix(1, 1);
      workspace.launch_items(MapColumns{.to = one_, .pad = 1}, 1);
    }
  }

  void forward() {
    for_each_chunk(2, [&](Workspace& memory, i64 first, i64 rows) {
      const Planes inputs = load_input(memory, first, rows);
      const Planes sums = memory.planes(order(), rows, std::max(shape_.width, shape_.outputs));
      const Planes hidden = memory.planes(order(), rows, shape_.width);
      for (int layer = 0; layer < shape_.layers(); ++layer) {
        const Planes own = sums.column_range(0, shape_.units(layer));
        apply_weights(layer, hidden.column_range(0, shape_.units_below(layer)), inputs, own);
        activate(layer, own,
                 layer < shape_.hidden_layers ? hidden : call_.output.row_range(first, rows));
      }
    });
  }

  Partials backward() {
    constexpr i64 kRowsWorthASplit = 256;
    constexpr i64 kMostSplits = 128;
    constexpr i64 kMostPartialFloats = 16 << 20;
    partials_.count = static_cast<int>(
        std::max<i64>(1, std::min({call_.inputs.rows() / kRowsWorthASplit, kMostSplits,
                                   kMostPartialFloats / shape_.partial_stride()})));
    partials_.values = workspace_.zeros<float>(partials_.count * shape_.partial_stride());
    for_each_chunk(2 * shape_.layers(), [&](Workspace& memory, i64 first, i64 rows) {
      backward_chunk(memory, first, rows);
    });
    return partials_;
  }

 private:
  // A layer's matrix has columns for the units below, then perhaps for the network's inputs.
  enum class Part : u8 { below, inputs };

  int order() const { return call_.inputs.order; }

  template <class Body>
  void for_each_chunk(int arrays, const Body& body) const {
    const i64 budget = std::max<i64>(workspace_.device().throughput.chunk_values, 4 << 20);
    const i64 row_floats =
        (i64{arrays} * shape_.width + 2 * shape_.inputs + 2 * shape_.outputs) * planes_;
    const i64 chunk = std::max<i64>(budget / row_floats / 128 * 128, 128);
    for (i64 first = 0; first < call_.inputs.rows(); first += chunk) {
      Workspace memory = workspace_.nested();
      body(memory, first, std::min(chunk, call_.inputs.rows() - first));
    }
  }

  void round_weights() {
    const i64 count = shape_.weight_offset(shape_.layers());
    const View<float> rounded = workspace_.take<float>(count);
    constexpr i64 kPiece = 1 << 30;
    for (i64 first = 0; first < count; first += kPiece) {
      const i64 size = std::min(kPiece, count - first);
      workspace_.launch_items(
          MapColumns{.from = Matrix::row_major(weights_.plane[0].data() + first, 1, size),
                     .to = Matrix::row_major(rounded.data() + first, 1, size),
                     .precision = shape_.precision},
          size);
    }
    weights_.plane[0] = rounded;
  }

  template <class T>
  Matrix weights_in(T* parameters, int layer, Part part) const {
    const Matrix whole = Matrix::row_major(parameters + shape_.weight_offset(layer),
                                           shape_.units(layer), shape_.fan_in(layer));
    const int below = shape_.units_below(layer);
    return part == Part::below ? whole.column_range(0, below)
                               : whole.column_range(below, shape_.inputs);
  }
  template <class T>
  Matrix biases_in(T* parameters, int layer) const {
    return Matrix::row_major(parameters + shape_.bias_offset(layer), 1, shape_.units(layer));
  }
  Matrix ones(i64 rows) const { return {one_.data, rows, 1, 0, 0}; }

  void multiply(linalg::Gemm product, DType precision) const {
    product.infinities_matter = false;
    linalg::multiply(workspace_.queue(), product, precision);
  }

  // result = left x a part of the layer's matrix, which is transposed on the way forward; or +=.
  void multiply_jets(int layer, Part part, const Planes& left, bool forward, const Planes& result,
                     bool accumulate) const {
    for (int s = 0; s < planes_; ++s) {
      for (int t = 0; t <= s; ++t) {
        if ((t & s) != t || weights_.plane[t].empty()) continue;
        const Matrix matrix = weights_in(weights_.plane[t].data(), layer, part);
        multiply({left.plane[s ^ t], forward ? matrix.transposed() : matrix, result.plane[s],
                  accumulate || t > 0},
                 shape_.precision);
      }
    }
  }

  void apply_weights(int layer, const Planes& below, const Planes& inputs,
                     const Planes& sums) const {
    if (layer > 0) multiply_jets(layer, Part::below, below, true, sums, false);
    if (shape_.reads_inputs(layer)) {
      multiply_jets(layer, Part::inputs, inputs, true, sums, layer > 0);
    }
    for (int s = 0; s < planes_ && shape_.biases; ++s) {
      const View<const float> parameters = call_.inputs.parameters.plane[s];
      if (parameters.empty()) continue;
      multiply({ones(sums.plane[s].rows), biases_in(parameters.data(), layer), sums.plane[s], true},
               DType::float32);
    }
  }

  Planes load_input(Workspace& memory, i64 first, i64 rows) const {
    const Planes source = call_.inputs.x.row_range(first, rows);
    const Planes input = memory.planes(order(), rows, shape_.inputs);
    for (int s = 0; s < planes_; ++s) {
      const MapColumns value{source.plane[s], input.plane[s], call_.map, InputMap::kPad,
                             shape_.precision};
      const MapColumns derivative{source.plane[s], input.plane[s], {call_.map.scale, 0}};
      memory.launch_items(s == 0 ? value : derivative, rows * shape_.inputs);
    }
    return input;
  }

  void activate(int layer, const Planes& sums, const Planes& activations) const {
    const Extent extent = Extent::of(sums.plane[0]);
    const DType precision = layer < shape_.hidden_layers ? shape_.precision : DType::float32;
    with_order(order(), [&]<int Order> {
      workspace_.launch_items(
          Activate<Order>{extent, shape_.activation_of(layer), precision, sums, activations},
          extent.size());
    });
  }

  void apply_slopes(int layer, const Planes& sums, const Planes& gradients,
                    const Planes& deltas) const {
    const Extent extent = Extent::of(sums.plane[0]);
    with_order(order(), [&]<int Order> {
      workspace_.launch_items(
          ApplySlopes<Order>{extent, shape_.activation_of(layer), sums, gradients, deltas},
          extent.size());
    });
  }

  Planes output_deltas(Workspace& memory, const Planes& sums, i64 first, i64 rows) const {
    const Planes deltas = memory.planes(order(), rows, shape_.outputs);
    const Objective objective = call_.objective.row_range(first, rows);
    if (call_.objective.loss == Loss::external) {
      apply_slopes(shape_.hidden_layers, sums, objective.planes(planes_ - 1), deltas);
    } else {
      const i64 loss_at = shape_.parameter_count();
      memory.queue().launch(
          EvaluateLoss{call_.objective.loss, shape_.output_activation, sums.plane[0],
                       objective.target, deltas.plane[0],
                       partials_.values.slice(loss_at, partials_.values.size() - loss_at),
                       shape_.partial_stride()},
          {partials_.count});
    }
    return deltas;
  }

  void add_to_partials(int layer, const Planes& below, const Planes& inputs,
                       const Planes& deltas) const {
    float* const partial = partials_.values.data();
    const auto add = [&](const Matrix& left, const Matrix& right, const Matrix& result) {
      multiply({left.transposed(), right, result, true, partials_.count, shape_.partial_stride()},
               shape_.precision);
    };
    const int highest = planes_ - 1;
    for (int s = 0; s < planes_; ++s) {
      if (layer > 0) {
        add(deltas.plane[s], below.plane[highest ^ s], weights_in(partial, layer, Part::below));
      }
      if (shape_.reads_inputs(layer)) {
        add(deltas.plane[s], inputs.plane[highest ^ s], weights_in(partial, layer, Part::inputs));
      }
    }
    if (shape_.biases) {
      add(ones(deltas.plane[0].rows), deltas.plane[highest], biases_in(partial, layer));
    }
  }

  void backward_chunk(Workspace& memory, i64 first, i64 rows) const {
    const Planes inputs = load_input(memory, first, rows);
    std::vector<Planes> below(1);  // Each layer's operand; the first layer has only the inputs.
    std::vector<Planes> sums;
    for (int layer = 0; layer < shape_.layers(); ++layer) {
      const auto take = [&] { return memory.planes(order(), rows, shape_.units(layer)); };
      apply_weights(layer, below[layer], inputs, sums.emplace_back(take()));
      if (layer < shape_.hidden_layers) activate(layer, sums[layer], below.emplace_back(take()));
    }
    const bool for_inputs = call_.input_gradient.has(planes_ - 1);
    const Planes of_inputs = memory.planes(order(), for_inputs ? rows : 0, shape_.inputs);
    bool reached_inputs = false;
    Planes deltas = output_deltas(memory, sums.back(), first, rows);
    for (int layer = shape_.hidden_layers; layer >= 0; --layer) {
      if (!call_.gradient.empty()) add_to_partials(layer, below[layer], inputs, deltas);
      if (for_inputs && shape_.reads_inputs(layer)) {
        multiply_jets(layer, Part::inputs, deltas, false, of_inputs, reached_inputs);
        reached_inputs = true;
      }
      if (layer == 0) break;
      multiply_jets(layer, Part::below, deltas, false, below[layer], false);  // Which has served.
      deltas = below[layer];
      apply_slopes(layer - 1, sums[layer - 1], deltas, deltas);
    }
    const Planes result = call_.input_gradient.row_range(first, rows);
    for (int s = 0; s < planes_; ++s) {
      if (!result.has(s)) continue;
      const InputMap scale{call_.map.scale * call_.objective.scale, 0};
      memory.launch_items(MapColumns{of_inputs.plane[s], result.plane[s], scale},
                          rows * result.plane[s].columns);
    }
  }

  Workspace& workspace_;
  const MlpShape& shape_;
  const MlpCall& call_;
  int planes_;
  ParameterPlanes weights_;  // With the values rounded, and so without the biases.
  Matrix one_;
  Partials partials_;
};

}  // namespace

void forward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call) {
  Layerwise(workspace, shape, call).forward();
}

Partials backward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call) {
  return Layerwise(workspace, shape, call).backward();
}

}  // namespace smalt::nn
