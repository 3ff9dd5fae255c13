// The source of the TF32 GEMM.
#pragma once

#include "smalt/launch.hpp"

namespace smalt::cuda {

inline constexpr int kGemmBlockSize = 256;

// An operand is K-major if its memory runs along the summed dimension. Split products have
// float32's accuracy.
KernelSource gemm_source(bool left_k_major, bool right_k_major, bool split = false);

}  // namespace smalt::cuda
