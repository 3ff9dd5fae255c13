// The arguments and the sizes that the host shares with the tuned KMeans kernels.
#pragma once

#include "kernels/kmeans/half_copy.hpp"
#include "kernels/kmeans/hamerly.hpp"
#include "kernels/kmeans/shortlist.hpp"

namespace smalt::cuda {

inline constexpr int kSearchThreads = 256;
inline constexpr int kSearchWarps = kSearchThreads / 32;

// For DirectSearch, which scores on the CUDA cores.
template <class T>
struct DirectArguments : kmeans::NativeSearch<T> {
  static constexpr int kSlots = 8;
  static constexpr int kScannedPerThread = 8;
  using Entry = kmeans::Shortlist<kSlots, 1>;

  // Values for each centre: its coordinates and half its squared norm, in whole 16-byte loads.
  static constexpr int pitch(int columns) { return round_up(columns + 1, 16 / int{sizeof(T)}); }
  // The sizes of a warp's two queues in shared memory: rows that are due for a search, and
  // shortlists to resolve. Each has room for one batch to wait while the phase before it adds
  // another.
  static constexpr int due_words(int rows_per_thread) {
    return 32 * (rows_per_thread + kScannedPerThread);
  }
  static constexpr int queue_words(int rows_per_thread) {
    return due_words(rows_per_thread) + 32 * (rows_per_thread + 1) * Entry::kWords;
  }
};

// For ResidentSearch and StreamedSearch, which score on tensor cores. In their GEMM, M runs over
// rows, N over centres and K over columns.
struct TensorArguments {
  static constexpr int kSlots = 16;
  static constexpr int kParts = 4;  // The lanes that share a row of the accumulator.
  static constexpr int kRowsPerWarp = 16;
  static constexpr int kRowsPerTile = kSearchWarps * kRowsPerWarp;
  using Entry = kmeans::Shortlist<kSlots, kParts>;

  View<const kmeans::HalfBlock> rows;
  View<const kmeans::HalfBlock> centres;
  View<const kmeans::RowRounding> roundings;
  View<const float> extremes;  // A kmeans::CentreExtremes.
  View<const i32> labels;
  View<const i32> progress;
  kmeans::FilterBound<float> bound;
  kmeans::Shortlists lists;  // One for each warp.
  int row_tiles;

  // A pipeline stage holds `chunk` float16 columns of a tile of rows and of a tile of centres, and
  // has two 8-byte mbarriers.
  static constexpr int stage_bytes(int centres_per_tile, int chunk) {
    return (kRowsPerTile + centres_per_tile) * chunk * 2 + 16;
  }
};

}  // namespace smalt::cuda
