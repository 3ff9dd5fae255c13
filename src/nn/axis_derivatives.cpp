#include "nn/axis_derivatives.hpp"

#include <algorithm>
#include <utility>

#include "kernels/nn/elementwise.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::nn {
namespace {

// Calls body(jets, part) for each part of `all` that one pass over jets gives.
template <class Body>
void for_each_derivative(Workspace& workspace, const Inputs& inputs, const AxisDerivatives& all,
                         const Body& body) {
  if (all.value.data != nullptr) body(inputs, all.value);
  const int axes = static_cast<int>(inputs.x.plane[0].columns);
  const UnitVectors directions(workspace, axes, inputs.rows());
  for (int axis = 0; axis < axes; ++axis) {
    check_interrupt();
    Inputs jets = inputs;
    for (const Matrix& matrix : {all.first, all.second}) {
      jets.x.plane[1 << jets.order++] = directions.along(axis);
      if (matrix.data == nullptr) continue;
      Matrix part = matrix.column_range(axis, matrix.columns / axes);
      part.column_stride *= axes;
      body(jets, part);
    }
  }
}

void add_to(const Workspace& workspace, View<float> sums, View<float> terms) {
  constexpr i64 kMostAtOnce = 1 << 30;
  for (i64 first = 0; first < sums.size(); first += kMostAtOnce) {
    const i64 count = std::min(kMostAtOnce, sums.size() - first);
    const Planes sum{{Matrix::row_major(sums.data() + first, 1, count)}};
    const Planes term{{Matrix::row_major(terms.data() + first, 1, count)}};
    workspace.launch_items(Combine<0>{Extent::of(sum.plane[0]), false, sum, term, sum}, count);
  }
}

}  // namespace

void forward_along_axes(const Network& network, Workspace& workspace, const Inputs& inputs,
                        const AxisDerivatives& results) {
  if (network.fuses(results)) return network.forward_along_axes(workspace, inputs, results);
  for_each_derivative(workspace, inputs, results, [&](const Inputs& jets, const Matrix& part) {
    network.forward(workspace, jets, part);
  });
}

void backward_along_axes(const Network& network, Workspace& workspace, const Inputs& inputs,
                         const AxisDerivatives& upstream, const Gradients& gradients) {
  if (network.fuses(upstream)) {
    return network.backward_along_axes(workspace, inputs, upstream, gradients);
  }
  Gradients term = gradients;
  term.parameters = workspace.take<float>(gradients.parameters.size());
  if (gradients.input.data != nullptr) {
    term.input = workspace.matrix(inputs.rows(), network.inputs());
  }
  bool is_first = true;
  for_each_derivative(workspace, inputs, upstream, [&](const Inputs& jets, const Matrix& part) {
    network.backward(workspace, jets, {.target = part}, is_first ? gradients : term);
    if (std::exchange(is_first, false)) return;
    add_to(workspace, gradients.parameters, term.parameters);
    add_to(workspace, gradients.input.values<float>(), term.input.values<float>());
  });
}

}  // namespace smalt::nn
