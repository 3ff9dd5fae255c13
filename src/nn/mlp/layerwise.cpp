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
      Planes input = load_input(memory, first, rows);
      const int widest = std::max(shape_.width, shape_.outputs);
      const Planes sums = memory.planes(order(), rows, widest);
      const Planes hidden = memory.planes(order(), rows, shape_.width);
      for (int layer = 0; layer < shape_.layers(); ++layer) {
        const Planes own = sums.column_range(0, units(layer));
        apply_weights(layer, input, own);
        input = layer < shape_.hidden_layers ? hidden : call_.output.row_range(first, rows);
        activate(layer, own, input);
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
  int order() const { return call_.inputs.order; }
  int units(int layer) const {
    return layer < shape_.hidden_layers ? shape_.width : shape_.outputs;
  }

  template <class Body>
  void for_each_chunk(int arrays, const Body& body) const {
    const i64 budget = workspace_.device().kind == DeviceKind::gpu ? 64 << 20 : 4 << 20;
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
  Matrix weights_in(T* parameters, int layer) const {
    return Matrix::row_major(parameters + shape_.weight_offset(layer), units(layer),
                             shape_.fan_in(layer));
  }
  template <class T>
  Matrix biases_in(T* parameters, int layer) const {
    return Matrix::row_major(parameters + shape_.bias_offset(layer), 1, units(layer));
  }
  Matrix ones(i64 rows) const { return {one_.data, rows, 1, 0, 0}; }

  void multiply(const linalg::Gemm& product, DType precision) const {
    linalg::multiply(workspace_.queue(), product, precision);
  }

  // result = left x the layer's matrix, which is transposed on the way forward.
  void multiply_jets(int layer, const Planes& left, bool forward, const Planes& result) const {
    for (int s = 0; s < planes_; ++s) {
      for (int t = 0; t <= s; ++t) {
        if ((t & s) != t || weights_.plane[t].empty()) continue;
        const Matrix matrix = weights_in(weights_.plane[t].data(), layer);
        multiply(
            {left.plane[s ^ t], forward ? matrix.transposed() : matrix, result.plane[s], t > 0},
            shape_.precision);
      }
    }
  }

  void apply_weights(int layer, const Planes& input, const Planes& sums) const {
    multiply_jets(layer, input, true, sums);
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
    const Matrix target = call_.objective.target.row_range(first, rows);
    if (call_.objective.loss == Loss::external) {
      apply_slopes(shape_.hidden_layers, sums, {{target}}, deltas);
    } else {
      const i64 loss_at = shape_.parameter_count();
      memory.queue().launch(
          EvaluateLoss{call_.objective.loss, shape_.output_activation, sums.plane[0], target,
                       deltas.plane[0],
                       partials_.values.slice(loss_at, partials_.values.size() - loss_at),
                       shape_.partial_stride()},
          {partials_.count});
    }
    return deltas;
  }

  void add_to_partials(int layer, const Planes& input, const Planes& deltas) const {
    const auto add = [&](const Matrix& left, const Matrix& right, const Matrix& result) {
      multiply({left.transposed(), right, result, true, partials_.count, shape_.partial_stride()},
               shape_.precision);
    };
    const int highest = planes_ - 1;
    for (int s = 0; s < planes_; ++s) {
      add(deltas.plane[s], input.plane[highest ^ s], weights_in(partials_.values.data(), layer));
    }
    if (shape_.biases) {
      add(ones(input.plane[0].rows), deltas.plane[highest],
          biases_in(partials_.values.data(), layer));
    }
  }

  void backward_chunk(Workspace& memory, i64 first, i64 rows) const {
    std::vector<Planes> inputs{load_input(memory, first, rows)};
    std::vector<Planes> sums;
    for (int layer = 0; layer < shape_.layers(); ++layer) {
      apply_weights(layer, inputs[layer],
                    sums.emplace_back(memory.planes(order(), rows, units(layer))));
      if (layer == shape_.hidden_layers) break;
      activate(layer, sums[layer], inputs.emplace_back(memory.planes(order(), rows, shape_.width)));
    }
    Planes deltas = output_deltas(memory, sums.back(), first, rows);
    for (int layer = shape_.hidden_layers; layer >= 0; --layer) {
      if (!call_.gradient.empty()) add_to_partials(layer, inputs[layer], deltas);
      if (layer == 0 && !call_.input_gradient.has(planes_ - 1)) return;
      multiply_jets(layer, deltas, false, inputs[layer]);  // The inputs have served.
      deltas = inputs[layer];
      if (layer > 0) apply_slopes(layer - 1, sums[layer - 1], deltas, deltas);
    }
    const Planes result = call_.input_gradient.row_range(first, rows);
    for (int s = 0; s < planes_; ++s) {
      if (!result.has(s)) continue;
      const InputMap scale{call_.map.scale * call_.objective.scale, 0};
      memory.launch_items(MapColumns{deltas.plane[s], result.plane[s], scale},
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
