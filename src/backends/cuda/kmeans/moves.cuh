// Updates the clusters' sums for the rows that changed cluster, when rows are wide.
//
// A LabelWriter spends an atomic on every word of every value. These kernels first sort the moves
// by cluster, with a counting sort whose counts come from ResolveRows. A thread can then add up a
// long run of rows in registers, and reading the rows is the whole cost.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"

namespace smalt::cuda {

// Turns the buckets' sizes into their starts. Runs as one block.
struct PlaceBuckets : MoveArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    u32 own = 0;
#pragma unroll 8
    for (const i64 bucket : group.each(buckets.sizes.size())) own += buckets.sizes[bucket];
    u32 start = group.exclusive_sum(own);
    for (const i64 bucket : group.each(buckets.sizes.size())) {
      cursors[bucket] = start;
      start += buckets.sizes[bucket];
    }
    if (group.rank() == group.size() - 1) total[0] = start;
  }
};

// Copies the moves that ResolveRows noted in the shortlists to their buckets.
struct SortMoves : MoveArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    for (const i64 list : group.tasks(lists.lengths.size())) {
      for (const u32 index : group.each(u32{lists.lengths[list]})) {
        const u32* entry = &lists.words[list * lists.capacity + i64{index} * Entry::kWords];
        const u32 row = entry[0];
        if (entry[1] == MoveBuckets::kStays) continue;
        buckets.for_each(list, static_cast<int>(entry[1]), labels[row], [&](u32 key, i64 bucket) {
          sorted[group.atomic_add(cursors, bucket, 1U)] = {row, key};
        });
      }
    }
  }
};

// A warp takes a segment of the sorted moves and a strip of columns. It cuts each value into the
// words that kmeans::Sums::share gives, but in doubles, which hold them and their sums exactly.
template <class T, int Depth>
struct SumMoves : SumArguments<T> {
  using SumArguments<T>::pass, SumArguments<T>::moves;

  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    const int columns = pass.data.columns();
    const int strips = ceil_div(columns, 32 * kPerLane);
    const i64 warps = group.count() * group.size() / 32;
    const i64 total = moves.total[0];
    // The same number of segments for each warp, as long as they are neither tiny nor too long.
    const i64 wanted = ceil_div(total * strips + 1, warps * kLongest) * warps / strips;
    const kmeans::Spans segments{total, max(ceil_div(total, max(wanted, i64{1})), i64{kShortest})};
    const i64 first_warp = group.rank() / 32 * group.count() + group.index();
    for (const i64 task : Range(first_warp, segments.count() * strips, warps)) {
      const i64 segment = task / strips;
      const int strip = static_cast<int>(task % strips);
      const auto own = moves.sorted.slice(segments.first(segment), segments.size(segment));
      add_up(group, own, strip * 32 * kPerLane + threadIdx.x % 32, strip == 0);
    }
  }

 private:
  static constexpr int kPerLane = 4;
  static constexpr int kBatch = 8;  // Rows whose loads are in flight at once.
  static constexpr int kShortest = 2;
  static constexpr int kLongest = 512;

  // One column's part of a run of moves.
  class Column {
   public:
    SMALT_INLINE void start(const kmeans::Sums& sums, int column) {
      exponent_ = -sums.bottoms[column] - (Depth - 1) * kmeans::Sums::kWordBits;
    }

    SMALT_INLINE void add(double product) {
      double rest = is_same<T, float> ? product * kmeans::power_of_two<double>(exponent_)
                                      : kmeans::times_power_of_two(product, exponent_);
      SMALT_UNROLL
      for (int word = Depth - 1; word > 0; --word) {
        const double whole = trunc(rest);
        words_[word] += whole;
        rest = (rest - whole) * 0x1p32;
      }
      words_[0] += rest;
    }

    SMALT_INLINE void flush(const Group& group, const kmeans::Sums& sums, int column,
                            MoveBuckets::Clusters clusters, bool is_wanted) {
      SMALT_UNROLL
      for (int word = 0; word < Depth; ++word) {
        const auto amount = static_cast<i64>(words_[word]);
        words_[word] = 0;
        if (amount == 0 || !is_wanted) continue;
        const auto add_to = [&](int cluster, i64 change) {
          if (cluster >= 0)
            group.atomic_add(sums.words, sums.offset(cluster, word) + column, change);
        };
        add_to(clusters.to, amount);
        add_to(clusters.from, -amount);
      }
    }

   private:
    int exponent_;  // Makes the highest word a product's integer part.
    double words_[Depth] = {};
  };

  SMALT_INLINE void add_up(const Group& group, View<const SortedMove> own, int first_column,
                           bool has_weights) const {
    const kmeans::Data<T>& data = pass.data;
    const int columns = data.columns();
    const auto count = static_cast<int>(own.size());
    Column totals[kPerLane];
    Column weight;
    SMALT_UNROLL
    for (int i = 0; i < kPerLane; ++i)
      totals[i].start(pass.sums, min(first_column + 32 * i, columns));
    weight.start(pass.sums, columns);

    // Each lane holds one of 32 moves. A batch is consecutive ones of the same key.
    const int lane = threadIdx.x % 32;
    SortedMove next = own[min(lane, count - 1)];
#pragma unroll 1
    for (int first = 0; first < count; first += 32) {
      const SortedMove held = next;
      next = own[min(first + 32 + lane, count - 1)];
      const T held_weight = data.weight(held.row);
      const u32 following = __shfl_sync(~0U, lane == 0 ? next.key : held.key, lane + 1);
      const u32 run_ends = __ballot_sync(~0U, following != held.key || first + lane == count - 1);
#pragma unroll 1
      for (int at = 0, size = 0; at < min(32, count - first); at += size) {
        size = __ffs((run_ends | 1U << 31) >> at | 1U << (kBatch - 1));
        T values[kBatch][kPerLane];
        SMALT_UNROLL
        for (int m = 0; m < kBatch; ++m) {
          const u32 row = __shfl_sync(~0U, held.row, at + min(m, size - 1));
          SMALT_UNROLL
          for (int i = 0; i < kPerLane; ++i) {
            values[m][i] =
                kmeans::element<T>(data.rows, row, min(first_column + 32 * i, columns - 1));
          }
        }
        SMALT_UNROLL
        for (int m = 0; m < kBatch; ++m) {
          const T factor = __shfl_sync(~0U, held_weight, at + m);
          const double wide = m < size ? factor : 0;
          SMALT_UNROLL
          for (int i = 0; i < kPerLane; ++i) totals[i].add(values[m][i] * wide);
          if (has_weights) weight.add(wide);
        }
        if ((run_ends >> (at + size - 1) & 1) == 0) continue;
        const auto clusters = moves.buckets.clusters_of(__shfl_sync(~0U, held.key, at));
        SMALT_UNROLL
        for (int i = 0; i < kPerLane; ++i) {
          const int column = first_column + 32 * i;
          totals[i].flush(group, pass.sums, column, clusters, column < columns);
        }
        weight.flush(group, pass.sums, columns, clusters, first_column == 0);
      }
    }
  }
};

}  // namespace smalt::cuda
