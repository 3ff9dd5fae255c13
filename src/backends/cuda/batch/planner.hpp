// Chooses the tuned kernels for a batch of KMeans problems from their shape. It needs no GPU.
#pragma once

#include "backends/cuda/kmeans/planner.hpp"

namespace smalt::cuda {

// IterateFits, with a DirectSearch among its steps.
KernelSource iterate_directly(const KMeansShape& shape, const DirectPlan& search);

}  // namespace smalt::cuda
