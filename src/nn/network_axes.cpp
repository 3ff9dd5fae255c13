// A network's Jacobian, and the diagonal of its Hessian, with every axis in one pass of the MLP.
#include "kernels/nn/elementwise.hpp"
#include "nn/axis_derivatives.hpp"

namespace smalt::nn {
namespace {

JetForm along_axes(int axes, const AxisDerivatives& wanted) {
  return {axes, wanted.second.data != nullptr ? axes : 0};
}

}  // namespace

// One chunk of rows. An encoding takes one axis at a time, as a jet whose directions are all that
// axis, and the MLP takes the components of all those jets together.
class Network::AxisPass {
 public:
  AxisPass(const Network& network, Workspace& workspace, const Inputs& chunk, i64 first_row,
           const AxisDerivatives& outputs)
      : network_(network),
        mlp_(*network.mlp_),  // NOLINT(bugprone-unchecked-optional-access): fuses() has held.
        workspace_(workspace),
        chunk_(chunk),
        axes_(network.inputs_),
        order_(along_axes(axes_, outputs).order()),
        directions_(workspace, axes_, chunk.rows()),
        pass_{.form = along_axes(axes_, outputs),
              .map = network.input_map_.value_or(InputMap{}),
              .parameters = chunk.parameters.plane[0].slice(0, network.mlp_parameters_)} {
    const auto own = [&](const Matrix& all, int axis, int step) {
      if (all.data == nullptr) return all;
      Matrix part = all.row_range(first_row, chunk.rows()).column_range(axis, network.outputs());
      part.column_stride *= step;
      return part;
    };
    pass_.output.of[0] = own(outputs.value, 0, 1);
    for (int axis = 0; axis < axes_; ++axis) {
      pass_.output.of[first(axis)] = own(outputs.first, axis, axes_);
      if (order_ == 2) pass_.output.of[second(axis)] = own(outputs.second, axis, axes_);
    }
    network.input_map_ ? take_inputs() : encode();
  }

  void forward() const { mlp_.forward(workspace_, pass_); }

  void backward(View<float> of_mlp, bool accumulate, const Gradients& of_encoding) {
    const bool through_encoding = !network_.input_map_ && (of_encoding.input.data != nullptr ||
                                                           !of_encoding.parameters.empty());
    pass_.input_gradient = through_encoding ? take_features() : Components{{of_encoding.input}};
    mlp_.backward(workspace_, pass_, of_mlp, accumulate);
    for (int axis = 0; axis < axes_ && through_encoding; ++axis) {
      // Each plane of the gradient pairs with the component that has the directions it lacks.
      Planes gradient = planes(pass_.input_gradient, axis);
      std::reverse(gradient.plane, gradient.plane + (1 << order_));
      network_.encoding_->backward(workspace_, along(axis), gradient, mlp_.shape().inputs,
                                   of_encoding);
    }
  }

 private:
  static int first(int axis) { return 1 + axis; }
  int second(int axis) const { return 1 + axes_ + axis; }

  Inputs along(int axis) const {
    Inputs jet = network_.for_encoding(chunk_);
    for (jet.order = 0; jet.order < order_; ++jet.order) {
      jet.x.plane[1 << jet.order] = directions_.along(axis);
    }
    return jet;
  }

  // The value goes with the first axis alone.
  Planes planes(const Components& all, int axis) const {
    return {{axis == 0 ? all.of[0] : Matrix{}, all.of[first(axis)], Matrix{},
             order_ == 2 ? all.of[second(axis)] : Matrix{}}};
  }

  Components take_features() const {
    const int columns = mlp_.shape().inputs;
    const int count = pass_.form.components();
    const Matrix all = workspace_.matrix(chunk_.rows(), count * columns, DType::float32, true);
    Components features;
    for (int c = 0; c < count; ++c) features.of[c] = all.column_range(c * columns, columns);
    return features;
  }

  void take_inputs() {
    pass_.input.of[0] = chunk_.x.plane[0];
    for (int axis = 0; axis < axes_; ++axis) pass_.input.of[first(axis)] = directions_.along(axis);
  }

  void encode() {
    pass_.input = take_features();
    for (int axis = 0; axis < axes_; ++axis) {
      network_.encoding_->forward(workspace_, along(axis), planes(pass_.input, axis),
                                  mlp_.shape().inputs);
    }
  }

  const Network& network_;
  const Mlp& mlp_;
  Workspace& workspace_;
  const Inputs& chunk_;
  int axes_;
  int order_;
  UnitVectors directions_;
  JetPass pass_;
};

bool Network::fuses(const AxisDerivatives& wanted) const {
  const JetForm form = along_axes(inputs_, wanted);
  return mlp_ && (wanted.first.data != nullptr || wanted.second.data != nullptr) &&
         form.components() <= JetForm::kMaxComponents && mlp_->fuses_jets(form);
}

void Network::forward_along_axes(Workspace& workspace, const Inputs& inputs,
                                 const AxisDerivatives& results) const {
  const auto run = [&](Workspace& memory, const Inputs& chunk, i64 first) {
    AxisPass(*this, memory, chunk, first, results).forward();
    for (const Matrix& result : {results.value, results.first, results.second}) {
      if (result.data == nullptr) continue;
      memory.launch_items(SpoilRows{chunk.x.plane[0], result.row_range(first, chunk.rows())},
                          chunk.rows(), 4 * inputs_);
    }
  };
  for_each_chunk(workspace, inputs, along_axes(inputs_, results).components(), run);
}

void Network::backward_along_axes(Workspace& workspace, const Inputs& inputs,
                                  const AxisDerivatives& upstream,
                                  const Gradients& gradients) const {
  const View<float> of_mlp = prepare_gradients(workspace, inputs, gradients, 1);
  const auto run = [&](Workspace& memory, const Inputs& chunk, i64 first) {
    AxisPass(*this, memory, chunk, first, upstream)
        .backward(of_mlp, first > 0, for_encoding(gradients, first, chunk.rows()));
  };
  for_each_chunk(workspace, inputs, along_axes(inputs_, upstream).components(), run);
}

}  // namespace smalt::nn
