// What a back end may implement to make fused attention faster.
#pragma once

#include <optional>

#include "kernels/attention/pass.hpp"
#include "smalt/queue.hpp"

namespace smalt::tensor {

// All that decides whether a kernel serves a call. No length is among it, so none costs a compile.
struct AttentionKind {
  DType dtype;
  i64 features;
  i64 value_features;
  std::optional<DType> bias;
  bool drops = false;
  bool has_positive_scale = true;
  bool trains = false;  // It is a backward pass, or one will follow.

  auto operator<=>(const AttentionKind&) const = default;
};

class TunedAttention {
 public:
  static constexpr const char* kName = "smalt::tensor::TunedAttention";

  virtual ~TunedAttention() = default;

  virtual bool takes(Device device, const AttentionKind& kind) = 0;
  // If so, every row's elements are adjacent and start on 16 bytes, but for those of a small bias.
  virtual bool needs_aligned_rows() const { return false; }
  virtual void attend(const Queue& queue, const AttentionKind& kind, const AttentionPass& pass) = 0;
};

}  // namespace smalt::tensor
