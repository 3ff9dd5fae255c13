// The sources of the networks' smaller tuned kernels.
#pragma once

#include "nn/tuned.hpp"

namespace smalt::cuda {

inline constexpr int kNetworkBlockSize = 256;

KernelSource encode_source(const nn::ScalarFeatures& features, DType dtype, bool paired);

// The arguments say whether each operand's memory runs along the summed dimension.
KernelSource matmul_source(bool left_along_sum, bool right_along_sum);

}  // namespace smalt::cuda
