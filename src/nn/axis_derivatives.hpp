// A network's outputs together with their derivatives along each axis of its input.
#pragma once

#include "nn/network.hpp"

namespace smalt::nn {

// Directions in which every row moves along one axis.
class UnitVectors {
 public:
  UnitVectors(Workspace& workspace, int axes, i64 rows)
      : impulse_(workspace.zeros<float>(2 * axes - 1).data()), axes_(axes), rows_(rows) {
    fill_columns(workspace, {{Matrix::row_major(impulse_, 1, 2 * axes - 1)}}, axes - 1, 1, 1);
  }

  Matrix along(int axis) const { return {impulse_ + axes_ - 1 - axis, rows_, axes_, 0}; }

 private:
  float* impulse_;  // Zeros with a one in the middle, so that each window is a unit vector.
  int axes_;
  i64 rows_;
};

// `inputs` have order 0, and at least one row. Writes the results that are present.
void forward_along_axes(const Network& network, Workspace& workspace, const Inputs& inputs,
                        const AxisDerivatives& results);

// `upstream` has the gradients for those results, of which an absent one is zero and at least one
// is present. Overwrites the gradients that are present, as Network::backward does.
void backward_along_axes(const Network& network, Workspace& workspace, const Inputs& inputs,
                         const AxisDerivatives& upstream, const Gradients& gradients);

}  // namespace smalt::nn
