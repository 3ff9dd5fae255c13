// The evaluators that run a user's networks on the tensor cores, as the run-time compiler finds
// them.
#pragma once

#include "smalt/backend/tuned_in_kernel.hpp"

namespace smalt::cuda {

inline constexpr nn::EvaluatorSource kWarpEvaluator{"smalt::cuda::WarpEvaluator",
                                                    "backends/cuda/in_kernel/evaluator.cuh"};
inline constexpr nn::EvaluatorSource kStagedWarpEvaluator{"smalt::cuda::StagedWarpEvaluator",
                                                          "backends/cuda/in_kernel/staging.cuh",
                                                          "smalt::cuda::WithStagedWeights"};

}  // namespace smalt::cuda
