// From a row's scores to its k nearest centres. A group takes one row at a time:
//
// 1. Deal the scores into a few times k slots, and keep each slot's minimum. A value that k of
//    those do not exceed is at least the k-th score, and gives a limit.
// 2. Collect the centres that score within the limit, which are usually a few more than k. Only the
//    slots whose minima are within it need a second look.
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
  // Of minima, and of the list. Both are multiples of Scores::kPadding. Unless the list holds every
  // centre, it has room for at least that many besides k.
  int slots;
  int capacity;
  // For each centre, how many earlier ones equal it; or nothing. With k of them it cannot be a
  // result.
  View<const i32> earlier_copies;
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
    const auto minima = own.slice(list_bytes, own.size() - list_bytes).template as<ScoreVector>();
    Ranking<T, Team> ranking(group, *this, own.slice(0, list_bytes), capacity);
    const int k = results.k();

    const Spans shares{data.rows.rows, ceil_div(data.rows.rows, group.count())};
    for (const i64 row :
         target::Member::kSerial ? group_share(group, shares) : group.tasks(data.rows.rows)) {
      if (results.has_no_direction(row)) {
        for (const int place : group.each(k)) results.write_without_direction(row, place);
        continue;
      }
      const float limit =
          scores.values.empty()
              ? infinity<float>()
              : scores.limit(row, data.columns(), bound_on_kth(group, scores.of(row), minima));
      if (!is_finite(limit) &&
          group.max(are_finite<T>(data.rows, row, group.each(data.columns())) ? 0 : 1) != 0) {
        for (const int place : group.each(k)) results.write_nonfinite(group, row, place);
        continue;
      }
      for (int first = 0, length = centres.count, kept = 0; first < centres.count;) {
        const View<i32> list = ranking.centres();
        const int end = first + min(length, centres.count - first);
        const int count =
            is_finite(limit)
                ? collect(group, {scores.of(row), minima, limit, first, end}, list, kept, counter)
                : take_all(group, first, end, list, kept);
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
  static constexpr int kSize = ScoreVector::kSize;
  static constexpr int kCounted = 32;  // More minima than this are bisected.
  static constexpr int kInFlight = target::Member::kSerial ? 1 : 4;  // Loads of scores.

  // What step 2 looks through: one row's scores, for the centres from `first` up to `end`.
  struct Sieve {
    View<const ScoreVector> scores;
    View<const ScoreVector> minima;
    float limit;
    int first;
    int end;

    // A bit for each score that is within the limit.
    SMALT_INLINE u32 survivors(const ScoreVector& vector) const {
      constexpr u32 kBits[] = {1,   2,   4,    8,    16,   32,   64,    128,
                               256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
      u32 bits = 0;
      SMALT_VECTORISE
      for (int i = 0; i < kSize; ++i) bits |= vector.values[i] > limit ? 0 : kBits[i];
      return bits;
    }
  };

  static SMALT_INLINE Range<i64> group_share(const Group& group, Spans shares) {
    return {shares.first(group.index()), min(shares.first(group.index() + 1), shares.rows), 1};
  }

  // Step 1. Slot s gets the scores of centres s, s + slots, and so on.
  SMALT_INLINE float bound_on_kth(const Group& group, View<const ScoreVector> own,
                                  View<ScoreVector> minima) const {
    const int stride = slots / kSize;
    const int last = (centres.count - 1) / kSize;
    for (const int vector : group.each(stride)) {
      ScoreVector least;
      for (float& value : least.values) value = infinity<float>();
      for (const int first : Range(vector, last + 1, kInFlight * stride)) {
        SMALT_UNROLL
        for (int step = 0; step < kInFlight; ++step) {
          const int at = first + step * stride;
          const ScoreVector& found = ScoreVector::read(own, at <= last ? at : first);
          SMALT_VECTORISE
          for (int i = 0; i < kSize; ++i) least.values[i] = min(least.values[i], found.values[i]);
        }
      }
      minima[vector] = least;
    }
    group.barrier();
    const View<const float> real = minima.as<const float>().slice(0, min(slots, centres.count));
    return real.size() <= kCounted ? kth_among(group, real, minima) : bound_among(group, real);
  }

  // The k-th least of a few minima, by counting. `vectors` holds the same, with their padding.
  SMALT_INLINE float kth_among(const Group& group, View<const float> minima,
                               View<const ScoreVector> vectors) const {
    const auto count = static_cast<int>(minima.size());
    i32 kth = ordered(infinity<float>());
    for (const int vector : group.each(ceil_div(count, kSize))) {
      const ScoreVector& own = ScoreVector::read(vectors, vector);
      int within[kSize] = {};
      for (int slot = 0; slot < count; ++slot) {
        const float other = minima[slot];
        SMALT_VECTORISE
        for (int i = 0; i < kSize; ++i) within[i] += other <= own.values[i] ? 1 : 0;
      }
      SMALT_VECTORISE
      for (int i = 0; i < kSize; ++i) {
        kth = min(kth, ordered(within[i] < results.k() ? infinity<float>() : own.values[i]));
      }
    }
    return from_ordered(group.min(kth));
  }

  // A value that at least k of these do not exceed, and hardly more than k.
  SMALT_INLINE float bound_among(const Group& group, View<const float> minima) const {
    constexpr int kMostBisections = 32;
    const auto count = static_cast<int>(minima.size());
    float low = infinity<float>();
    i32 lowest = ordered(low);
    i32 highest = ordered(-low);
    for (const int slot : group.each(count)) {
      const i32 bits = ordered(minima[slot]);
      lowest = min(lowest, bits);
      highest = max(highest, bits < ordered(low) ? bits : ordered(-low));
    }
    low = from_ordered(group.min(lowest));
    const int k = results.k();
    if (k == 1) return low;

    // Bisect, from the largest finite minimum on.
    float bound = infinity<float>();
    float pivot = from_ordered(group.max(highest));
    for (int step = 0; step < kMostBisections && pivot < bound; ++step) {
      int within = 0;
      for (const int slot : group.each(count)) within += minima[slot] <= pivot ? 1 : 0;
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
  static SMALT_INLINE float from_ordered(i32 bits) {
    return bit_cast<float>(ordered(bit_cast<float>(bits)));
  }

  // Step 2. These two append to a list of `count` entries, and return the length that it then
  // needs.
  SMALT_INLINE int take_all(const Group& group, int first, int end, View<i32> list,
                            int count) const {
    for (const int i : group.each(min(end - first, capacity - count))) list[count + i] = first + i;
    group.barrier();
    return count + end - first;
  }

  // Padding never survives a finite limit.
  SMALT_INLINE int collect(const Group& group, const Sieve& sieve, View<i32> list, int count,
                           View<i32> counter) const {
    constexpr bool kIsAlone = target::Member::kSerial;
    if (group.rank() == 0) counter[0] = count;
    group.barrier();
    const int stride = slots / kSize;
    const int first = sieve.first / kSize;
    const int last = (sieve.end - 1) / kSize;
    const int sweep = first == 0 ? 0 : first / stride * stride;
    for (const int vector : group.each(stride)) {
      if (sieve.survivors(ScoreVector::read(sieve.minima, vector)) == 0) continue;
      const int own_first = sweep + vector + (sweep + vector < first ? stride : 0);
      for (const int start : Range(own_first, last + 1, kInFlight * stride)) {
        u32 survivors = 0;
        SMALT_UNROLL
        for (int step = 0; step < kInFlight; ++step) {
          const int at = start + step * stride;
          const u32 found = sieve.survivors(ScoreVector::read(sieve.scores, min(at, last)));
          survivors |= (at <= last ? found : 0) << step * kSize;
        }
        for (; survivors != 0; survivors &= survivors - 1) {
          const int bit = leading_exponent(static_cast<float>(survivors & -survivors));
          const int centre = (start + bit / kSize * stride) * kSize + bit % kSize;
          if (!earlier_copies.empty() && earlier_copies[centre] >= results.k()) continue;
          const int place = kIsAlone ? count++ : group.atomic_add(counter, 0, 1);
          if (place < capacity) list[place] = centre;
        }
      }
    }
    if (kIsAlone) return count;
    group.barrier();
    count = counter[0];
    group.barrier();
    return count;
  }
};

}  // namespace smalt::kmeans
