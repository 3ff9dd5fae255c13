// The rest of an iteration: new centres from the sums, and the decision to stop.
#pragma once

#include "kernels/kmeans/assign.hpp"

namespace smalt::kmeans {

template <class T>
struct ClusterUpdate {
  Scaled<T> weight;
  T shift;  // Squared, after scaling. It is zero only if the centre stays.
};

template <class T>
struct UpdateCentres {
  static constexpr const char* kHeader = "kernels/kmeans/update.hpp";

  Pass<T> pass;
  View<T> next;
  View<ClusterUpdate<T>> updates;
  T shift_scale;  // Suits the tolerance. Shifts far from that may overflow or underflow.
  int heaviest;   // The cluster that weightless ones copy, or -1 to leave them where they are.
  // If present, a cluster that has a zero here has the sums that its centre came from.
  View<const u8> touched = {};

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    for (const i64 cluster : group.tasks(pass.centres.count)) {
      const ClusterUpdate<T> own = update(cluster, group.each(pass.centres.columns));
      const T shift = group.sum(own.shift);
      if (group.rank() == 0) updates[cluster] = ClusterUpdate<T>{own.weight, shift};
    }
  }

  // Writes these columns of one centre, which on a CPU must be all. The shift is theirs alone.
  SMALT_OUTLINED ClusterUpdate<T> update(i64 cluster, Range<int> own_columns) const {
    const int columns = pass.centres.columns;
    const Scaled<T> own = pass.sums.template total<T>(cluster, columns);
    const bool stays = !touched.empty() && touched[cluster] == 0;
    const i64 source = stays ? -1 : own.value.high > 0 ? cluster : heaviest;
    const Scaled<T> weight =
        source == cluster || source < 0 ? own : pass.sums.template total<T>(source, columns);
    Change change;
    if (kVectorWidth > 1 && columns >= kFewestBlocked) {
      for (const int first : Range(0, columns, kBlock))
        update_block<kBlock>(cluster, source, weight, first, min(columns - first, kBlock), change);
    } else {
      for (const int column : own_columns)
        update_block<1>(cluster, source, weight, column, 1, change);
    }
    return {own,
            change.moved != 0 ? max(change.shift, power_of_two<T>(-Real<T>::kBias)) : change.shift};
  }

 private:
  // Columns that a CPU takes through each step together.
  static constexpr int kBlock = kVectorWidth > 1 ? 128 : 1;
  static constexpr int kFewestBlocked = 8;

  struct Change {
    T shift = 0;
    int moved = 0;
  };

  template <int Width>
  SMALT_OUTLINED void update_block(i64 cluster, i64 source, Scaled<T> weight, int first, int wanted,
                                   Change& change) const {
    const int count = Width == 1 ? 1 : wanted;
    const View<const T> old =
        pass.centres.values.slice(cluster * pass.centres.columns + first, count);
    const View<T> to = next.slice(cluster * pass.centres.columns + first, count);
    if (source < 0) {
      for (int i = 0; i < count; ++i) to[i] = T{old[i]};
      return;
    }
    T means[Width];
    pass.sums.template totals<T, Width>(
        source, first, count, [&](int i, Scaled<T> sum) { means[i] = divide(sum, weight); });
    T squares[Width];
    for (int i = count; i < Width; ++i) squares[i] = 0;
    int moved = 0;
    for (int i = 0; i < count; ++i) {
      const T before = old[i];
      const T step = (means[i] - before) * shift_scale;
      squares[i] = step * step;
      moved |= means[i] != before ? 1 : 0;
    }
    for (int i = 0; i < count; ++i) to[i] = means[i];
    if constexpr (Width == 1) {
      change.shift += squares[0];
    } else {
      change.shift += fold<Width / 2>(squares);
    }
    change.moved |= moved;
  }

  static SMALT_INLINE T divide(Scaled<T> sum, Scaled<T> weight) {
    return times_power_of_two(sum.value / weight.value, sum.exponent - weight.exponent);
  }
};

// Runs as one group.
template <class T>
struct ConcludeIteration {
  static constexpr const char* kHeader = "kernels/kmeans/update.hpp";

  View<const ClusterUpdate<T>> updates;
  View<i32> progress;
  T tolerance;
  bool relocated;  // The host has already done what it can for empty clusters.

  void operator()(Group& group) const {
    if (!is_running(progress)) return;
    T shift = 0;
    int weightless = 0;
    for (const i64 cluster : group.each(updates.size())) {
      const ClusterUpdate<T> update = updates[cluster];
      shift += update.shift;
      if (update.weight.value.high <= 0) weightless = 1;
    }
    shift = group.sum(shift);
    weightless = group.max(weightless);
    if (group.rank() != 0) return;
    if (weightless != 0 && !relocated) {
      progress[kState] = kHasEmptyCluster;
      return;
    }
    const int changed = progress[kLabelsChanged];
    progress[kState] = changed == 0 ? kSameLabels : shift <= tolerance ? kSmallShift : kRunning;
    progress[kIterations] = i32{progress[kIterations]} + 1;
    progress[kLabelsChanged] = 0;
  }
};

}  // namespace smalt::kmeans
