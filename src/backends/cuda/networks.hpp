// The sources of the networks' smaller tuned kernels.
#pragma once

#include "nn/tuned.hpp"

namespace smalt::cuda {

inline constexpr int kNetworkBlockSize = 256;

// The tuned kernel for a grid task if there is one, else the portable one fixed to this grid.
KernelSource grid_source(nn::GridTask task, int order, int dims, int features, bool level_by_level);

// The arguments say whether each operand's memory runs along the summed dimension.
KernelSource matmul_source(bool left_along_sum, bool right_along_sum);

}  // namespace smalt::cuda
