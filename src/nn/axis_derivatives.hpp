// A network's outputs together with their derivatives along each axis of its input.
#pragma once

#include "nn/network.hpp"

namespace smalt::nn {

// `inputs` have order 0, and at least one row. Writes the results that are present.
void forward_along_axes(const Network& network, Workspace& workspace, const Inputs& inputs,
                        const AxisDerivatives& results);

// `upstream` has the gradients for those results, of which an absent one is zero and at least one
// is present. Overwrites the gradients that are present, as Network::backward does.
void backward_along_axes(const Network& network, Workspace& workspace, const Inputs& inputs,
                         const AxisDerivatives& upstream, const Gradients& gradients);

}  // namespace smalt::nn
