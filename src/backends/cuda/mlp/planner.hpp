// Fitting an MLP into a multiprocessor's registers and shared memory.
#pragma once

#include <vector>

#include "backends/cuda/mlp/plan.cuh"
#include "backends/cuda/runtime/gpu.hpp"

namespace smalt::cuda {

struct MlpLaunch {
  MlpPlan plan;
  int blocks_per_multiprocessor = 1;
  KernelSource source;
};

// The shape as C++ source.
std::string shape_initializer(const nn::MlpShape& shape);

// Whether the kernel that keeps its weights on the chip can take such a shape, if they fit.
bool has_resident_kernel(const nn::MlpShape& shape);

MatrixFormat format_of(const Matrix& matrix);

// The launches that do what `request` describes, in order. The planner fills in MlpPlan's fields
// from `scales_rows` on. Where the weights exceed shared memory, or the gradients' accumulators the
// registers, each launch takes some of the layers. Empty if the model does not fit at all.
std::vector<MlpLaunch> plan_mlp(const Gpu& gpu, const MlpPlan& request, bool sum_gradients);

}  // namespace smalt::cuda
