// The sources of the networks' smaller tuned kernels.
#pragma once

#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cuda {

inline constexpr int kNetworkBlockSize = 256;

KernelSource encode_source(const nn::ScalarFeatures& features, DType dtype, bool paired);

// An operand is K-major if its memory runs along the summed dimension.
KernelSource matmul_source(bool left_k_major, bool right_k_major);

}  // namespace smalt::cuda
