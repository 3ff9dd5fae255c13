// Choosing the tile and the warps of the kernel over jets.
#pragma once

#include <optional>

#include "backends/cuda/mlp/jets/arguments.cuh"
#include "backends/cuda/runtime/gpu.hpp"

namespace smalt::cuda {

// The request with its `warps` and `groups`. Empty if no tile fits the GPU.
std::optional<JetPlan> with_tile(const Gpu& gpu, JetPlan plan);

// Whether the plan runs as a SingleLayer, which has no tile and no packed weights.
bool is_single_layer(const JetPlan& plan);

KernelSource jet_source(const Gpu& gpu, const JetPlan& plan);

}  // namespace smalt::cuda
