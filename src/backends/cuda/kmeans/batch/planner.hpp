// Chooses the tuned kernels for a batch of KMeans problems from their shape. It needs no GPU.
#pragma once

#include "backends/cuda/kmeans/planner.hpp"

namespace smalt::cuda {

// SeedGreedily, with TryInRegisters among its steps.
KernelSource seed_in_registers(const KMeansShape& shape);

// IterateFits, with a DirectSearch among its steps. The rows must be of the work's type.
KernelSource iterate_directly(const KMeansShape& shape, const DirectPlan& search);

// A single fit's plan in which the two roundings, `search` and `resolve` serve every fit of a
// batch, and an IterateFits that leaves the search to them.
struct BatchTensorPlan {
  TensorPlan search;
  KernelSource iterate;
};

// Nothing if DirectSearch suits a batch of such problems better.
std::optional<BatchTensorPlan> plan_batch_tensor(const Gpu& gpu, const KMeansShape& shape,
                                                 i64 rows);

}  // namespace smalt::cuda
