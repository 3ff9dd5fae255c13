// What the host and the tuned KMeans kernels both know.
#pragma once

#include "kernels/kmeans/half_copy.hpp"
#include "kernels/kmeans/leads.hpp"
#include "kernels/kmeans/shortlist.hpp"

namespace smalt::cuda {

inline constexpr int kSearchThreads = 256;
inline constexpr int kSearchWarps = kSearchThreads / 32;

template <class T>
struct DirectArguments : kmeans::NativeSearch<T> {
  static constexpr int kSlots = 8;
  static constexpr int kScannedPerThread = 8;
  using Entry = kmeans::Shortlist<kSlots, 1>;

  static constexpr int pitch(int columns) { return round_up(columns + 1, 16 / int{sizeof(T)}); }
  // A warp's two queues: rows that are due for a search, and entries to be settled.
  static constexpr int due_words(int rows_per_thread) {
    return 32 * (rows_per_thread + kScannedPerThread);
  }
  static constexpr int queue_words(int rows_per_thread) {
    return due_words(rows_per_thread) + 32 * (rows_per_thread + 1) * Entry::kWords;
  }
};

struct TensorArguments {
  static constexpr int kSlots = 16;
  static constexpr int kParts = 4;
  static constexpr int kRowsPerWarp = 16;
  static constexpr int kRowsPerTile = kSearchWarps * kRowsPerWarp;
  using Entry = kmeans::Shortlist<kSlots, kParts>;

  View<const kmeans::HalfBlock> rows;
  View<const kmeans::HalfBlock> centres;
  View<const kmeans::RowRounding> roundings;
  View<const float> extremes;
  View<const i32> labels;
  View<const i32> progress;
  kmeans::FilterBound<float> bound;
  kmeans::Shortlists lists;  // One for each warp.
  int row_tiles;

  // A stage holds `chunk` columns of a tile of rows and of one of centres, and has two barriers.
  static constexpr int stage_bytes(int centres_per_tile, int chunk) {
    return (kRowsPerTile + centres_per_tile) * chunk * 2 + 16;
  }
};

}  // namespace smalt::cuda
