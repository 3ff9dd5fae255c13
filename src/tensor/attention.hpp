// Fused attention, whose memory is in proportion to its operands.
#pragma once

#include "smalt/backend/tuned_attention.hpp"
#include "tensor/tensor.hpp"

namespace smalt::tensor {

// output = dropout(softmax(scale * query * transpose(key) + bias)) * value, over tensors of
// [batch, head, position, feature]. Runs of the query's heads may share a key's and a value's.
// Results have adjacent features, and start on 16 bytes.
struct Attention {
  struct Gradients {
    Tensor output;
    Tensor query;
    Tensor key;
    Tensor value;
  };

  Tensor query;
  Tensor key;
  Tensor value;
  std::optional<Tensor> bias;  // It broadcasts.
  double scale = 1;
  bool causal = false;
  double dropout = 0;
  Tensor seed;  // An int64 scalar, which only dropout reads.
  Tensor output;
  Tensor log_totals;  // Of the softmax's denominators: dense float32 [batch, head, position].
  std::optional<Gradients> gradients;  // If present, the last three are computed from the rest.
  bool trains = false;                 // A backward pass will follow.
};

// Whether `attend` takes such a call, and should be preferred to products and a softmax that hold
// this many scores.
SMALT_API bool should_fuse(Device device, const AttentionKind& kind, i64 scores);
SMALT_API void attend(const Queue& queue, const Attention& attention);

}  // namespace smalt::tensor
