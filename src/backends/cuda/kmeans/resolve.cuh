// Gives their exact labels to the rows that a tensor-core search has listed.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"

namespace smalt::cuda {

// A lane takes one shortlist. A sole candidate is the label, and a row with very many is left to
// RescoreRows or SettleCrowd. The rest are measured by the warp's teams, in turns.
template <class T, class Team>
struct ResolveRows : ResolveArguments<T> {
  using Base = ResolveArguments<T>;
  using Base::buckets, Base::crowd, Base::lists, Base::pass;
  using Entry = TensorArguments::Entry;

  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    kmeans::LabelWriter<T> writer(group, pass);
    // Several warps share a list, and take its entries alternately, so a short one is still spread.
    const auto warps = static_cast<u32>(group.count() * group.size() / 32);
    const auto list_count = static_cast<u32>(lists.lengths.size());
    const u32 shares = max(warps / list_count, 1U);
    const u32 own = group.rank() / 32 * static_cast<u32>(group.count()) + group.index();
    for (const u32 task : Range(own, list_count * shares, warps)) {
      const u32 list = task / shares;
      const u32 length = lists.lengths[list];
      for (const u32 first : Range(task % shares, length, 32 * shares)) {
        const u32 index = first + threadIdx.x % 32 * shares;
        resolve(group, writer, list, min(index, length - 1), index < length);
      }
    }
    writer.finish();
  }

 private:
  SMALT_INLINE void resolve(const Group& group, kmeans::LabelWriter<T>& writer, i64 list, u32 index,
                            bool is_real) const {
    const auto words_of = [&](u32 at) {
      return lists.words.slice(list * lists.capacity + i64{at} * Entry::kWords, Entry::kWords);
    };
    const View<u32> words = words_of(index);
    const u32 row = words[0];
    const int previous = pass.labels[row];

    // Phase 1: count the candidates.
    int candidates = 0;
    int label = previous;
    if (is_real) {
      Entry{words}.for_each(pass.centres.count, [&](int centre) {
        ++candidates;
        label = centre;
      });
    }
    const bool is_crowded = crowd.takes(candidates);
    if (is_crowded) {
      crowd.add(group, row);
      label = previous;
    }

    // Phase 2: choose among several.
    const bool is_open = candidates > 1 && !is_crowded;
    const int chosen = take_turns<Team>(is_open, index, [&](u64 at) {
      const Entry entry{words_of(static_cast<u32>(at))};
      return kmeans::nearest<Team>(pass.data, entry.words[0], pass.centres, entry);
    });
    if (is_open) label = chosen;

    // Phase 3: move the rows now, or else count the moves, and note them for SortMoves.
    const bool moves = label != previous;
    if (!pass.sums.words.empty()) {
      take_turns<Team>(moves, u64{row} << 32 | static_cast<u32>(label), [&](u64 both) {
        writer.template assign<Team>(static_cast<i64>(both >> 32), static_cast<int>(both));
        return 0;
      });
      return;
    }
    if (moves) writer.template assign<kmeans::Solo>(row, label);
    if (buckets.sizes.empty() || !is_real) return;
    words[1] = moves ? static_cast<u32>(previous) : MoveBuckets::kStays;
    if (!moves) return;
    buckets.for_each(list, previous, label,
                     [&](u32 /*key*/, i64 bucket) { group.atomic_add(buckets.sizes, bucket, 1U); });
  }
};

}  // namespace smalt::cuda
