// Putting one row's candidates in their exact order. It is the order in which nearest() would
// choose them: by distance(), by precise_distance() where that cannot tell, then by
// compare_exactly(), and last by index.
#pragma once

#include "kernels/kmeans/codebook/results.hpp"

namespace smalt::kmeans {

// A list of candidates that a whole group works on. Every step finds each entry's new place by
// counting, so members never exchange entries and a CPU's loops have no unpredictable branch. All
// members make the same calls, and each call ends with a barrier.
template <class T, class Team>
class Ranking {
 public:
  // `capacity` is a multiple of 4.
  static constexpr i64 bytes(i64 capacity) {
    return capacity * i64{sizeof(Scaled<T>) + 2 * sizeof(T) + 5 * sizeof(i32)};
  }

  SMALT_INLINE Ranking(const Group& group, const Query<T>& query, View<u8> memory, int capacity)
      : group_(group), query_(query) {
    i64 used = 0;
    const auto take = [&]<class Value>(View<Value>& array) {
      const i64 size = capacity * i64{sizeof(Value)};
      array = memory.slice(used, size).template as<Value>();
      used += size;
    };
    take(precise_);
    take(squares_);
    take(spare_squares_);
    take(centres_);
    take(spare_centres_);
    take(order_);
    take(is_joined_);
    take(spare_joined_);
  }

  // The caller appends candidates here.
  SMALT_INLINE View<i32> centres() const { return centres_; }

  // Measures the entries from `measured` up to `count`, and puts the k nearest of all in front.
  SMALT_INLINE void rank(i64 row, int measured, int count, int k) {
    for (const int i : team_entries(measured, count)) {
      const T square = query_.template measure<Team>(row, centres_[i]);
      if (Team::rank() == 0) squares_[i] = square;
    }
    group_.barrier();
    if (count <= 1) return;
    sort(count);
    // Those that are not close to the k-th are out.
    int rivals = min(k, count);
    const T limit = close_limit<T>(squares_[rivals - 1]);
    while (rivals < count && squares_[rivals] <= limit) ++rivals;
    int any_close = 0;
    for (const int i : group_.each(rivals - 1)) any_close |= are_close(i, i + 1) ? 1 : 0;
    if (group_.max(any_close) != 0) settle(row, rivals, k);
  }

  SMALT_INLINE void report(i64 row, const Results<T>& results) const {
    const View<T> distances = spare_squares_;
    if (results.has_distances()) {
      const int k = results.k();
      const auto is_usable = [&](int i) {
        return is_in_range<T>(squares_[i], query_.data.columns());
      };
      int any_unusable = 0;
      for (const int i : group_.each(k)) {
        distances[i] = results.reported(squares_[i], query_.data.scale);
        any_unusable |= is_usable(i) ? 0 : 1;
      }
      if (group_.max(any_unusable) != 0) {
        for (const int i : team_entries(0, k)) {
          if (is_usable(i)) continue;
          const T found = results.template remeasured<Team>(query_, row, centres_[i]);
          if (Team::rank() == 0) distances[i] = found;
        }
        group_.barrier();
      }
    }
    for (const int i : group_.each(results.k())) {
      results.write(row, i, centres_[i], results.has_distances() ? running_max(distances, i) : 0);
    }
    group_.barrier();
  }

 private:
  static constexpr int kSortedByCounting = target::Member::kSerial ? 256 : 32;

  SMALT_INLINE Range<int> team_entries(int first, int end) const {
    return {first + group_.rank() / Team::kSize, end, group_.size() / Team::kSize};
  }

  // Squares are never negative or NaN, so their bits order as integers.
  SMALT_INLINE auto key(int i) const {
    const T square = squares_[i];
    if constexpr (is_same<T, float>) {
      return bit_cast<i32>(square);
    } else {
      return bit_cast<i64>(square);
    }
  }

  // Whether distance() leaves the order of two entries open.
  SMALT_INLINE bool are_close(int i, int j) const {
    const T a = squares_[i];
    const T b = squares_[j];
    return max(a, b) <= close_limit(min(a, b));
  }

  SMALT_INLINE void move(int from, int to) const {
    spare_squares_[to] = T{squares_[from]};
    spare_centres_[to] = i32{centres_[from]};
  }
  SMALT_INLINE void finish_moves() {
    group_.barrier();
    const View<T> squares = squares_;
    const View<i32> centres = centres_;
    squares_ = spare_squares_;
    centres_ = spare_centres_;
    spare_squares_ = squares;
    spare_centres_ = centres;
  }

  // A stable merge sort by distance(). An entry's place in its first block is a count, and in each
  // merge a binary search.
  SMALT_INLINE void sort(int count) {
    for (const int i : group_.each(count)) {
      const int first = i / kSortedByCounting * kSortedByCounting;
      const int end = min(first + kSortedByCounting, count);
      const auto own = key(i);
      int place = first;
      for (int j = first; j < end; ++j) place += key(j) < own + (j < i ? 1 : 0) ? 1 : 0;
      move(i, place);
    }
    finish_moves();
    for (int width = kSortedByCounting; width < count; width *= 2) {
      for (const int i : group_.each(count)) {
        const int other = (i & -width) ^ width;
        const auto bound = key(i) + (other < i ? 1 : 0);
        int before = 0;
        for (int step = width; step > 0; step /= 2) {
          const int next = before + step;
          if (next <= min(width, count - other) && key(other + next - 1) < bound) before = next;
        }
        move(i, (i & ~width) + before);
      }
      finish_moves();
    }
  }

  // Corrects the order of sorted entries that are close to each other.
  SMALT_INLINE void settle(i64 row, int count, int k) {
    constexpr int kExponentOfZero = -(1 << 20);
    for (const int i : team_entries(0, count)) {
      if (!(i > 0 && are_close(i - 1, i)) && !(i + 1 < count && are_close(i, i + 1))) continue;
      Scaled<T> found = precise_distance<Team>(query_.data, row, query_.centres[centres_[i]]);
      found = Scaled<T>::of(found.value, found.exponent);
      if (found.value.high == 0) found.exponent = kExponentOfZero;
      if (Team::rank() == 0) precise_[i] = found;
    }
    group_.barrier();

    // First by precise distance. Neighbours that it cannot tell apart are joined in a run.
    for (const int i : group_.each(count)) {
      int place = i;
      for (int j = i - 1; j >= 0 && are_close(j, i); --j) place -= is_below(i, j) ? 1 : 0;
      for (int j = i + 1; j < count && are_close(i, j); ++j) place += is_below(j, i) ? 1 : 0;
      order_[place] = i;
    }
    group_.barrier();
    int any_joined = 0;
    for (const int at : group_.each(count)) {
      const int i = order_[at];
      const int previous = order_[max(at - 1, 0)];
      const bool is_joined =
          at > 0 && are_close(previous, i) &&
          compare_precisely<T>(precise_[previous], precise_[i], query_.data.columns()) == 0;
      is_joined_[at] = is_joined ? 1 : 0;
      any_joined |= is_joined ? 1 : 0;
      move(i, at);
    }
    finish_moves();
    while (group_.max(any_joined) != 0) any_joined = split_runs(row, count, k);
  }

  // The places from `first` up to `end`.
  struct Run {
    int first;
    int end;
  };

  // A run that lies beyond the k nearest needs no order, so it counts as single entries.
  SMALT_INLINE Run run_at(int at, int count, int k) const {
    Run run{at, at + 1};
    while (is_joined_[run.first] != 0) --run.first;
    if (run.first >= k) return {at, at + 1};
    while (run.end < count && is_joined_[run.end] != 0) ++run.end;
    return run;
  }

  // One level of a quicksort. It compares each run's entries exactly with its middle one. Those
  // that tie with it are then in their places, by index, and the others make two shorter runs.
  // Returns whether this member has seen such a run.
  SMALT_INLINE int split_runs(i64 row, int count, int k) {
    const View<i32> signs = order_;
    for (const int at : team_entries(0, count)) {
      const Run run = run_at(at, count, k);
      const int pivot = (run.first + run.end) / 2;
      const int sign =
          at == pivot ? 0
                      : compare_exactly<Team>(query_.data.rows, row, query_.centres[centres_[at]],
                                              query_.centres[centres_[pivot]]);
      if (Team::rank() == 0) signs[at] = sign;
    }
    group_.barrier();
    int any_joined = 0;
    for (const int at : group_.each(count)) {
      const Run run = run_at(at, count, k);
      const int sign = signs[at];
      const int centre = centres_[at];
      int nearer = 0;
      int alike = 0;
      for (int j = run.first; j < run.end; ++j) {
        nearer += signs[j] < sign ? 1 : 0;
        alike += int{signs[j] == sign} & int{centres_[j] < centre};
      }
      const int place = run.first + nearer + alike;
      const int is_joined = sign != 0 && alike > 0 ? 1 : 0;
      spare_joined_[place] = is_joined;
      any_joined |= is_joined;
      move(at, place);
    }
    finish_moves();
    const View<i32> joined = is_joined_;
    is_joined_ = spare_joined_;
    spare_joined_ = joined;
    return any_joined;
  }

  SMALT_INLINE bool is_below(int i, int j) const {
    const Scaled<T> a = precise_[i];
    const Scaled<T> b = precise_[j];
    return a.exponent != b.exponent ? a.exponent < b.exponent : a.value < b.value;
  }

  // Rounding may have left a truly nearer centre with the larger distance, but callers expect
  // distances that never decrease.
  static SMALT_INLINE T running_max(View<T> distances, int last) {
    T most = distances[last];
    const T clear = most * (1 - 4 * kDistanceError<T>);
    for (int i = last - 1; i >= 0 && distances[i] > clear; --i) most = max(most, T{distances[i]});
    return most;
  }

  const Group& group_;
  const Query<T>& query_;
  View<T> squares_;
  View<i32> centres_;
  View<T> spare_squares_;
  View<i32> spare_centres_;
  // For settle(): each close entry's precise distance, the entries in that order, and whether each
  // place is in a run with the one before it.
  View<Scaled<T>> precise_;
  View<i32> order_;
  View<i32> is_joined_;
  View<i32> spare_joined_;
};

}  // namespace smalt::kmeans
