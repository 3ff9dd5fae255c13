// Planning fused attention for a GPU.
#pragma once

#include <vector>

#include "backends/cuda/attention/plan.cuh"
#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/tuned_attention.hpp"

namespace smalt::cuda {

// The forward pass's launch and, if the kind trains, those of the backward pass. Empty if the GPU
// cannot run them all.
std::vector<FlashPlan> plan_attention(const Gpu& gpu, const tensor::AttentionKind& kind);
KernelSource attention_source(const Gpu& gpu, const FlashPlan& plan);

}  // namespace smalt::cuda
