// What an attention kernel is compiled for, and how it lays out shared memory.
#pragma once

#include "kernels/attention/pass.hpp"

namespace smalt::cuda {

// A block's warpgroups each keep a tile of 64 "stationary" rows, and share the tiles of the other
// side as those are "streamed" through two stages. The keys are stationary in AttentionPhase::keys,
// and otherwise the queries.
struct FlashPlan {
  static constexpr int kSide = 64;

  tensor::AttentionPhase phase;
  DType dtype;
  int features;  // These two are padded to a multiple of 16.
  int value_features;
  bool biased;
  bool drops;
  int warpgroups;
  // With wide heads the registers hold only one of these two gradients, so each has a launch.
  bool sums_keys = true;
  bool sums_values = true;

  constexpr bool keeps_keys() const { return phase == tensor::AttentionPhase::keys; }
  constexpr int rows() const { return warpgroups * kSide; }
  static constexpr int tile_bytes(int columns) { return kSide * round_up(columns, 64) * 2; }

  // Each side has two tiles: Q and dO, or K and V. A forward pass has no dO.
  constexpr int pair_bytes() const { return tile_bytes(features) + tile_bytes(value_features); }
  constexpr int stationary_bytes() const {
    return phase == tensor::AttentionPhase::forward ? tile_bytes(features) : pair_bytes();
  }
  // A stage is a pair, each warpgroup's tile of the bias, and the facts of streamed queries.
  constexpr int facts_offset() const {
    return pair_bytes() + (biased ? warpgroups * tile_bytes(kSide) : 0);
  }
  constexpr int stage_bytes() const {
    return facts_offset() + (keeps_keys() ? kSide * int{sizeof(tensor::QueryFacts)} : 0);
  }
  constexpr int shared_bytes() const { return warpgroups * stationary_bytes() + 2 * stage_bytes(); }
};

struct FlashArguments {
  tensor::AttentionPass pass;
  View<tensor::QueryFacts> facts;
};

}  // namespace smalt::cuda
