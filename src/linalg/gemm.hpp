// The one matrix product that networks and tensors both call.
#pragma once

#include "kernels/linalg/gemm.hpp"
#include "smalt/queue.hpp"

namespace smalt::linalg {

// On the device's tuned kernel if it has one. See TunedGemm for `precision`.
SMALT_API void multiply(const Queue& queue, const Gemm& product, DType precision);

}  // namespace smalt::linalg
