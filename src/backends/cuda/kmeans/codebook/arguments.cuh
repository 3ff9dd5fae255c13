// The arguments and the sizes that the host shares with the tuned Codebook kernels.
#pragma once

#include "kernels/kmeans/codebook/scores.hpp"

namespace smalt::cuda {

// For ScoreTiles. The copies are in a FragmentLayout, and padded to whole tiles of the largest
// size.
struct ScoreArguments {
  static constexpr int kThreads = 128;  // Two warps down and two across.
  static constexpr int kLargestTile = 64;

  View<const kmeans::HalfBlock> rows;
  View<const kmeans::HalfBlock> centres;
  View<float> scores;
  i64 pitch;
  int row_count;
  int centre_count;
  int blocks;  // For each point.
};

}  // namespace smalt::cuda
