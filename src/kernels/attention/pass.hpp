// What every implementation of fused attention is given.
//
//   S = scale * Q K^T + bias     P = softmax(S)     O = dropout(P) V
//
// None of them stores S or P. The forward pass takes the keys a tile at a time with an online
// softmax, and keeps the logarithm of each query's denominator. From that the backward pass makes
// each tile of P again. With dP = dropout(dO V^T), and `dot` the sum of a row of dO * O:
//
//   dS = P * (dP - dot)     dQ = scale * dS K     dK = scale * dS^T Q     dV = dropout(P)^T dO
#pragma once

#include "kernels/linalg/matrices.hpp"

namespace smalt::tensor {

using Heads = linalg::Matrices;  // Of [batch, head, row, column].

// Philox gives each query two words, and a cheap hash of those and a key's number decides on their
// weight. So the mask is the same on every device, in tiles of any shape and orientation.
struct Dropout {
  struct Salt {
    u32 first = 0;
    u32 second = 0;
  };

  View<const u64> seed;  // One value, or none without dropout.
  u32 threshold = 0;     // The probability, in units of 2^-32.
  float boost = 1;       // Of the weights that are kept.

  constexpr bool drops() const { return !seed.empty(); }

  SMALT_INLINE Salt salt(i64 query) const {
    if (!drops()) return {};
    const PhiloxBlock block(seed[0], query);
    return {block.word[0], block.word[1]};
  }

  SMALT_INLINE bool keeps(Salt salt, int key) const {
    u32 hash = (salt.first ^ static_cast<u32>(key)) * 0x9e3779b1U;
    hash = (hash ^ hash >> 16 ^ salt.second) * 0x85ebca6bU;
    return (hash ^ hash >> 13) * 0xc2b2ae35U >= threshold;
  }
};

// All that a backward pass needs to know of a query, besides its rows of Q and dO.
struct alignas(16) QueryFacts {
  float log_total;
  float dot;
  Dropout::Salt salt;
};

// No size is zero. A query that sees no key gets zeros, for its output and for its logarithm.
struct AttentionPass {
  int batch;
  int heads;
  int key_heads;  // Each serves a run of the query's heads.
  Heads query;
  Heads key;
  Heads value;
  Heads bias;
  Heads output;
  View<float> log_totals;  // By query_number.
  float scale;
  bool causal;  // A query sees the keys up to its own position.
  Dropout dropout;

  // Present in a backward pass, which reads `output` and `log_totals`.
  Heads output_gradient;
  Heads query_gradient;
  Heads key_gradient;
  Heads value_gradient;

  constexpr int queries() const { return static_cast<int>(query.first.rows); }
  constexpr int keys() const { return static_cast<int>(key.first.rows); }
  constexpr int features() const { return static_cast<int>(key.first.columns); }
  constexpr int value_features() const { return static_cast<int>(value.first.columns); }
  constexpr int sharing() const { return heads / key_heads; }
  constexpr bool is_biased() const { return bias.first.data != nullptr; }
  constexpr bool is_backward() const { return output_gradient.first.data != nullptr; }

  constexpr i64 query_number(i64 sample, int head, int row) const {
    return (sample * heads + head) * queries() + row;
  }
  // How many keys the queries before `end` can see.
  constexpr int keys_seen(int end) const { return causal ? min(keys(), end) : keys(); }
};

// What the online softmax subtracts from scores whose maximum is `largest`.
SMALT_INLINE float softmax_shift(float largest) {
  return largest == -infinity<float>() ? 0 : largest;
}

// A backward pass takes the queries' side first, which leaves their facts for the keys' side. Each
// sums within one group, so no gradient needs atomics, and all are repeatable.
enum class AttentionPhase : u8 { forward, queries, keys };

}  // namespace smalt::tensor
