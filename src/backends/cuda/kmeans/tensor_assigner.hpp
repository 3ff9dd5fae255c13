// The assignment step on tensor cores.
#pragma once

#include "backends/cuda/kmeans/planner.hpp"

namespace smalt::cuda {

// For a job whose shape has a TensorPlan. Null if the process may compile no more kernels.
template <class T>
std::unique_ptr<kmeans::Assigner<T>> tensor_assigner(const kmeans::Job<T>& job);

// Those that it launches on ordinary values, or none if there is no such plan.
template <class T>
std::vector<const Kernel*> tensor_kernels(const kmeans::Job<T>& job);

// An upper bound on the memory that it holds.
kmeans::Workspace tensor_workspace(const KMeansShape& shape);

}  // namespace smalt::cuda
