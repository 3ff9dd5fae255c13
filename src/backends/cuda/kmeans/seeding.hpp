// Chooses the tuned kernels of seeding. It needs no GPU.
#pragma once

#include <optional>

#include "backends/cuda/runtime/gpu.hpp"
#include "kernels/kmeans/filter.hpp"

namespace smalt::cuda {

struct MarkingPlan {
  kmeans::FilterBound<float> bound;
  int depth;  // The GEMM's K.
  KernelSource round_rows;
  KernelSource round_candidates;
  KernelSource mark;
  i64 scratch_bytes;
};

// None if the GPU has no tensor cores that we use, or the rows are too wide for their bound.
std::optional<MarkingPlan> plan_marking(const Gpu& gpu, int columns);

// The kernel of trials.cuh, for float32 or float64.
KernelSource trials_kernel(DType work);

// The lanes that measure a distance between rows of this width together.
int measuring_lanes(int columns);
// A kernel of seeding/walk.hpp, for teams of so many lanes.
KernelSource measuring_kernel(const char* name, int lanes);

}  // namespace smalt::cuda
