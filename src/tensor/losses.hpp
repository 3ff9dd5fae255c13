// Losses over class indices, and loss scaling.
#pragma once

#include <optional>

#include "kernels/tensor/nll.hpp"
#include "tensor/tensor.hpp"

namespace smalt::tensor {

// All but the targets have one floating type. A bad target is a fault: see fault.hpp.
struct NllTask {
  Tensor scores;  // [samples, classes, ...]. Backward, this is the result: their gradient.
  Tensor targets;
  std::optional<Tensor> weights;
  Tensor losses;  // Backward, their gradient.
  Tensor total;
  i64 ignored;
  LossReduction reduction;
  bool backward;
  const char* caller;
};
SMALT_API void nll_loss(const Queue& queue, const NllTask& task);

// Dense tensors, as the kernel CtcPaths describes them.
struct CtcTask {
  Tensor paths;
  Tensor labels;
  Tensor sample_steps;
  Tensor sample_labels;
  Tensor losses;
  bool backward;
};
SMALT_API void sum_ctc_paths(const Queue& queue, const CtcTask& task);

// Multiplies the gradients by `factor`, and sets `overflowed` to 1 if any value was not finite.
// Those two hold one float32 each.
SMALT_API void unscale(const Queue& queue, std::span<const Tensor> gradients, const Tensor& factor,
                       const Tensor& overflowed);

}  // namespace smalt::tensor
