// From a row's scores to its k nearest centres. A group takes one row at a time:
//
// 1. Deal the scores into a few times k slots, and keep each slot's minimum. A value that k of those
//    do not exceed is at least the k-th score, and gives a limit.
// 2. Collect the centres that score within the limit, which are usually a few more than k.
// 3. Measure those exactly, and rank them.
//
// If more survive than the list holds, steps 2 and 3 take the centres a range at a time, and keep
// the k nearest so far.
#pragma once

#include "kernels/kmeans/codebook/ranking.hpp"

namespace smalt::kmeans {

template <class T, class Team = Solo>
struct SelectNearest : Query<T> {
  static constexpr const char* kHeader = "kernels/kmeans/codebook/select.hpp";
  using Query<T>::centres;
  using Query<T>::data;

  Scores scores;
  Results<T> results;
  // Multiples of Scores::kPadding. Unless the list holds every centre, it has room for that many
  // besides k.
  int slots;
  int capacity;
  View<u8> memory;  // group_bytes() for each group, if that is too much for the scratchpad.

  constexpr i64 group_bytes() const {
    return slots * i64{sizeof(float)} + Ranking<T, Team>::bytes(capacity);
  }
  constexpr i64 scratch_bytes() const {
    return Group::kScratchAlignment + (memory.empty() ? group_bytes() : 0);
  }

  void operator()(Group& group) const {
    const View<i32> counter = group.scratch<i32>(1);
    const View<u8> own = memory.empty()
                             ? group.scratch<u8>(group_bytes())
                             : memory.slice(group.index() * group_bytes(), group_bytes());
    const i64 list_bytes = Ranking<T, Team>::bytes(capacity);
    const View<float> minima = own.slice(list_bytes, own.size() - list_bytes).template as<float>();
    Ranking<T, Team> ranking(group, *this, own.slice(0, list_bytes), capacity);
    const int k = results.k();

    const Spans shares{data.rows.rows, ceil_div(data.rows.rows, group.count())};
    for (const i64 row : target::Member::kSerial ? group_share(group, shares)
                                                 : group.tasks(data.rows.rows)) {
      if (results.has_no_direction(row)) {
        for (const int place : group.each(k)) results.write_without_direction(row, place);
        continue;
      }
      const float limit = scores.values.empty()
                              ? infinity<float>()
                              : scores.limit(row, data.columns(), bound_on_kth(group, row, minima));
      if (!is_finite(limit) &&
          group.max(are_finite<T>(data.rows, row, group.each(data.columns())) ? 0 : 1) != 0) {
        for (const int place : group.each(k)) results.write_nonfinite(group, row, place);
        continue;
      }
      for (int first = 0, length = centres.count, kept = 0; first < centres.count;) {
        const int end = first + min(length, centres.count - first);
        const int count = collect(group, row, limit, first, end, kept, ranking.centres(), counter);
        if (count > capacity) {
          const i64 fitting = i64{end - first} * (capacity - k) / (2 * i64{count - kept});
          length = max(static_cast<int>(fitting), capacity - k) & -Scores::kPadding;
          continue;
        }
        if (count > kept) ranking.rank(row, kept, count, k);
        kept = min(count, k);
        first = end;
      }
      ranking.report(row, results);
    }
  }

 private:
  static SMALT_INLINE Range<i64> group_share(const Group& group, Spans shares) {
    return {shares.first(group.index()), min(shares.first(group.index() + 1), shares.rows), 1};
  }

  SMALT_INLINE View<const float> scores_of(i64 row) const {
    return scores.values.slice(row * scores.pitch, scores.pitch);
  }

  // Step 1. A member reads only the minima that it wrote.
  SMALT_INLINE float bound_on_kth(const Group& group, i64 row, View<float> minima) const {
    constexpr int kMostBisections = 32;
    const View<const float> own = scores_of(row);
    const int length = round_up(centres.count, kVectorWidth);
    float low = infinity<float>();
    for (const int vector : group.each(slots / kVectorWidth)) {
      float least[kVectorWidth];
      for (float& value : least) value = infinity<float>();
#ifdef __CUDACC__
#pragma unroll 8
#endif
      for (i64 first = vector * kVectorWidth; first < length; first += slots) {
        SMALT_VECTORISE
        for (int i = 0; i < kVectorWidth; ++i) least[i] = min(least[i], own[first + i]);
      }
      for (int i = 0; i < kVectorWidth; ++i) minima[vector * kVectorWidth + i] = least[i];
    }
    i32 lowest = ordered(low);
    i32 highest = ordered(-low);
    for (const int slot : group.each(slots)) {
      const i32 bits = ordered(minima[slot]);
      lowest = min(lowest, bits);
      highest = max(highest, bits < ordered(low) ? bits : ordered(-low));
    }
    low = bit_cast<float>(ordered(bit_cast<float>(group.min(lowest))));
    const int k = results.k();
    if (k == 1) return low;

    // Bisect, from the largest finite minimum on, until hardly more than k are within the bound.
    float bound = infinity<float>();
    float pivot = bit_cast<float>(ordered(bit_cast<float>(group.max(highest))));
    for (int step = 0; step < kMostBisections && pivot < bound; ++step) {
      int within = 0;
      for (const int slot : group.each(slots)) within += minima[slot] <= pivot ? 1 : 0;
      within = group.sum(within);
      (within < k ? low : bound) = pivot;
      if (within >= k && within <= k + k / 16) break;
      pivot = low / 2 + bound / 2;
    }
    return bound;
  }

  // Bits that order as the values do, so that a CPU can vectorise their minimum. It is its own
  // inverse.
  static SMALT_INLINE i32 ordered(float value) {
    const auto bits = bit_cast<i32>(value);
    return bits ^ ((bits >> 31) & 0x7fffffff);
  }

  // Step 2, for the centres from `first` up to `end`. Returns the length that the list needs.
  SMALT_INLINE int collect(const Group& group, i64 row, float limit, int first, int end, int count,
                           View<i32> list, View<i32> counter) const {
    if (!is_finite(limit)) {
      for (const int i : group.each(min(end - first, capacity - count))) list[count + i] = first + i;
      group.barrier();
      return count + end - first;
    }
    const View<const float> own = scores_of(row);
    if constexpr (target::Member::kSerial) {
      for (int start = first; start < end; start += kVectorWidth) {
        u32 survivors = 0;
        SMALT_VECTORISE
        for (int i = 0; i < kVectorWidth; ++i) {
          survivors |= own[start + i] > limit ? 0 : kBits[i];
        }
        for (; survivors != 0; survivors &= survivors - 1) {
          const int lowest = leading_exponent(static_cast<float>(survivors & -survivors));
          list[min(count++, capacity)] = start + lowest;
        }
      }
      return count;
    } else {
      if (group.rank() == 0) counter[0] = count;
      group.barrier();
      constexpr int kInFlight = 8;
      for (const int start : Range(first + group.rank(), end, kInFlight * group.size())) {
        float found[kInFlight];
        SMALT_UNROLL
        for (int i = 0; i < kInFlight; ++i) found[i] = own[min(start + i * group.size(), end - 1)];
        SMALT_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const int centre = start + i * group.size();
          if (found[i] > limit || centre >= end) continue;
          const int place = group.atomic_add(counter, 0, 1);
          if (place < capacity) list[place] = centre;
        }
      }
      group.barrier();
      count = counter[0];
      group.barrier();
      return count;
    }
  }

  static constexpr u32 kBits[Scores::kPadding] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                  256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
};

}  // namespace smalt::kmeans
