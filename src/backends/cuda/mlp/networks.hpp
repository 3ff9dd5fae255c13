// The sources of the networks' smaller tuned kernels.
#pragma once

#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cuda {

inline constexpr int kNetworkBlockSize = 256;

KernelSource encode_source(const nn::ScalarFeatures& features, DType dtype, bool paired);

}  // namespace smalt::cuda
