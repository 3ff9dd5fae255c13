// Fitting an MLP into a multiprocessor's registers and shared memory.
#pragma once

#include <vector>

#include "backends/cuda/gpu.hpp"
#include "backends/cuda/kernels/mlp_plan.hpp"

namespace smalt::cuda {

struct MlpLaunch {
  MlpPlan plan;
  int blocks_per_multiprocessor = 1;
  KernelSource source;
};

MatrixFormat format_of(const Matrix& matrix);

// The launches that do what `request` describes; they fill in its last three fields. Where the
// gradient sums of all the layers exceed the registers, each launch recomputes the forward pass and
// sums some of them. Empty if the model does not fit.
std::vector<MlpLaunch> plan_mlp(const Gpu& gpu, const MlpPlan& request, bool sum_gradients);

}  // namespace smalt::cuda
