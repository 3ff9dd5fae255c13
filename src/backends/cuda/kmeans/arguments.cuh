// The arguments and the sizes that the host shares with the tuned KMeans kernels.
#pragma once

#include "kernels/kmeans/half_copy.hpp"
#include "kernels/kmeans/hamerly.hpp"
#include "kernels/kmeans/shortlist.hpp"
#include "kernels/kmeans/ties.hpp"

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

// For the searches that score on tensor cores. In their GEMM, M runs over rows, N over centres and
// K over columns.
struct TensorArguments {
  static constexpr int kSlots = 16;
  static constexpr int kParts = 4;  // The lanes that share a row of the accumulator.
  static constexpr int kRowsPerWarp = 16;
  static constexpr int kRowsPerTile = kSearchWarps * kRowsPerWarp;
  // With fewer centres no part has more runs than a shortlist can name.
  static constexpr int kFewestRescored = 2 * kParts * kSlots + 1;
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
  View<float> thresholds = {};  // If present, gets those of the listed rows, for RescoreRows.

  // A pipeline stage holds `chunk` float16 columns of a tile of rows and of a tile of centres, and
  // has two 8-byte mbarriers.
  static constexpr int stage_bytes(int centres_per_tile, int chunk) {
    return (kRowsPerTile + centres_per_tile) * chunk * 2 + 16;
  }
};

// Rows that one kernel leaves to a later one.
struct Crowd {
  static constexpr int kFewestCandidates = 16;

  View<u32> rows;   // If empty, none are left.
  View<u32> count;  // One word, zero at first.
  int most_kept;    // ResolveRows leaves a row that has more candidates.

  SMALT_INLINE bool takes(int candidates) const { return !rows.empty() && candidates > most_kept; }
  SMALT_INLINE void add(const Group& group, u32 row) const {
    rows[group.atomic_add(count, 0, 1U)] = row;
  }
};

// How moves are sorted. With few clusters a move's key names both the cluster that the row leaves
// and the one that it joins, so the row is read once. With many, such keys would seldom repeat, and
// a move becomes two that name one cluster each.
struct MoveBuckets {
  static constexpr u32 kStays = ~1U;  // In a shortlist, in place of a row's former label.

  struct Clusters {
    int from;  // Either may be -1, for none.
    int to;
  };

  // Zeros at first, or empty if moves are not sorted. There are several sets of all the keys, so
  // that a busy key's atomics are spread over several addresses.
  View<u32> sizes;
  u32 clusters;
  bool are_pairs;

  constexpr u32 keys() const { return clusters * (are_pairs ? clusters + 1 : 2); }

  // Calls visit(key, bucket) for a move that is noted in the shortlists of `list`.
  template <class Visit>
  SMALT_INLINE void for_each(i64 list, int from, int to, const Visit& visit) const {
    const u32 first = static_cast<u32>(list) % (static_cast<u32>(sizes.size()) / keys()) * keys();
    const u32 key = are_pairs ? (from + 1) * clusters + to : to;
    visit(key, first + key);
    if (!are_pairs && from >= 0) visit(clusters + from, first + clusters + from);
  }

  SMALT_INLINE Clusters clusters_of(u32 key) const {
    const auto line = static_cast<int>(key / clusters);
    const auto place = static_cast<int>(key % clusters);
    if (are_pairs) return {line - 1, place};
    return line == 0 ? Clusters{-1, place} : Clusters{place, -1};
  }
};

template <class T>
struct ResolveArguments {
  kmeans::Pass<T> pass;  // Without sums if moves are sorted.
  kmeans::Shortlists lists;
  Crowd crowd;
  MoveBuckets buckets;
};

struct alignas(8) SortedMove {
  u32 row;
  u32 key;
};

// For PlaceBuckets and SortMoves.
struct MoveArguments {
  using Entry = TensorArguments::Entry;

  View<const i32> progress;
  View<const i32> labels;
  kmeans::Shortlists lists;
  MoveBuckets buckets;
  View<u32> cursors;  // For each bucket, where its next move goes.
  View<u32> total;    // One word.
  View<SortedMove> sorted;
};

template <class T>
struct SumArguments {
  kmeans::Pass<T> pass;
  MoveArguments moves;
};

template <class T>
struct RescoreArguments {
  static constexpr int kRows = 32;
  static constexpr int kPitch = kRows + 2;  // Of the staged blocks. Padded against conflicts.
  static constexpr int kMostSurvivors = 96;

  struct Shared {
    i32 survivors[kRows][kMostSurvivors];
    i32 counts[kRows];
    float thresholds[kRows];
  };

  kmeans::Pass<T> pass;
  View<const kmeans::HalfBlock> rows;
  View<const kmeans::HalfBlock> centres;
  int blocks;  // Of a point.
  int rows_per_tile;
  int centres_per_tile;
  View<const float> thresholds;
  Crowd wanted;
  Crowd crowd;  // Gets the rows that have more survivors.

  static constexpr i64 scratch_bytes(i64 blocks) {
    return sizeof(Shared) + blocks * kPitch * sizeof(kmeans::HalfBlock);
  }
};

template <class T>
struct CrowdArguments {
  static constexpr int kSide = 16;
  static constexpr int kQuad = 4;

  struct alignas(16) Quad {
    T values[kQuad];
  };

  // The two least squared distances among some centres. NaN is passed over.
  struct Minima {
    T best;
    T second;
    int label;

    static SMALT_INLINE Minima none() { return {infinity<T>(), infinity<T>(), -1}; }
    SMALT_INLINE void add(int centre, T square) {
      if (!(square < second)) return;
      second = max(best, square);
      if (square < best) label = centre;
      best = min(best, square);
    }
  };

  struct Shared {
    Quad tiles[2][kSide]
              [kSide + 1];  // Of rows and of centres, by column. Padded against conflicts.
    Minima minima[kQuad][kSide * kSide];
    i32 columns[kSide][kmeans::SparseRow<T>::kMostColumns];
  };

  kmeans::Pass<T> pass;
  kmeans::Frame<T> frame;
  kmeans::CentreNotes<T> notes;
  Crowd crowd;
};

}  // namespace smalt::cuda
