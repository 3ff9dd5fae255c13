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

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    for (const i64 cluster : group.tasks(pass.centres.count)) {
      const ClusterUpdate<T> own = update(cluster, group.each(pass.centres.columns));
      const T shift = group.sum(own.shift);
      if (group.rank() == 0) updates[cluster] = ClusterUpdate<T>{own.weight, shift};
    }
  }

  // Writes these columns of one centre. The shift is theirs alone.
  SMALT_INLINE ClusterUpdate<T> update(i64 cluster, Range<int> own_columns) const {
    const int columns = pass.centres.columns;
    const Scaled<T> own = pass.sums.template total<T>(cluster, columns);
    const i64 source = own.value.high > 0 ? cluster : heaviest;
    const Scaled<T> weight =
        source == cluster || source < 0 ? own : pass.sums.template total<T>(source, columns);
    T shift = 0;
    int moved = 0;
    // A CPU finds the means a vector at a time.
    T means[kVectorWidth];
    int first_held = -1;
    const auto mean_of = [&](int column) {
      const int first = column / kVectorWidth * kVectorWidth;
      if (kVectorWidth == 1 || first + kVectorWidth > columns) {
        return divide(pass.sums.template total<T>(source, column), weight);
      }
      if (first != first_held) {
        pass.sums.template totals<T, kVectorWidth>(
            source, first, [&](int lane, Scaled<T> sum) { means[lane] = divide(sum, weight); });
        first_held = first;
      }
      return means[column - first];
    };
    for (const int column : own_columns) {
      const T old = pass.centres.values[cluster * columns + column];
      const T mean = source < 0 ? old : mean_of(column);
      next[cluster * columns + column] = mean;
      const T step = (mean - old) * shift_scale;
      shift += step * step;
      moved |= mean != old ? 1 : 0;
    }
    return {own, moved != 0 ? max(shift, power_of_two<T>(-Real<T>::kBias)) : shift};
  }

 private:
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
