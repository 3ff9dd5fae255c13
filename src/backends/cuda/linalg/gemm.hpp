// The source of the TF32 GEMM.
#pragma once

#include "smalt/launch.hpp"

namespace smalt::cuda {

inline constexpr int kGemmBlockSize = 256;

// The arguments say whether each operand's memory runs along the summed dimension.
KernelSource gemm_source(bool left_along_sum, bool right_along_sum);

}  // namespace smalt::cuda
