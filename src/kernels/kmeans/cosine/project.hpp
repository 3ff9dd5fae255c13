// What the cosine metric adds to an update of the centres.
#pragma once

#include "kernels/kmeans/cosine/unit_scale.hpp"
#include "kernels/kmeans/update.hpp"

namespace smalt::kmeans {

// Follows UpdateCentres. Of all unit vectors, the one nearest a cluster's rows is their mean's
// direction. So this scales each mean to unit length, and measures the centre's shift anew. Where
// the rows cancel, the centre stays.
template <class T>
struct ProjectCentres {
  static constexpr const char* kHeader = "kernels/kmeans/cosine/project.hpp";
  static constexpr i64 kScratchBytes = kUnitLanes * sizeof(Wide<T>);

  Centres<T> previous;
  View<T> means;
  View<ClusterUpdate<T>> updates;
  View<const i32> progress;
  T shift_scale;

  void operator()(Group& group) const {
    if (!is_running(progress)) return;
    const int columns = previous.columns;
    const View<Wide<T>> lane_sums = group.scratch<Wide<T>>(kUnitLanes);
    for (const i64 cluster : group.tasks(previous.count)) {
      const View<T> mean = means.slice(cluster * columns, columns);
      const UnitScale<T> scale = scale_of(group, mean, lane_sums);
      T shift = 0;
      for (const int column : group.each(columns)) {
        const T old = previous.values[cluster * columns + column];
        const T projected = scale.is_zero() ? old : scale(mean[column]);
        mean[column] = projected;
        const T step = (projected - old) * shift_scale;
        if (projected != old) shift = max(shift + step * step, power_of_two<T>(-Real<T>::kBias));
      }
      shift = group.sum(shift);
      if (group.rank() == 0) {
        ClusterUpdate<T> update = updates[cluster];
        update.shift = shift;
        updates[cluster] = update;
      }
    }
  }

 private:
  static SMALT_INLINE UnitScale<T> scale_of(const Group& group, View<const T> row,
                                            View<Wide<T>> lane_sums) {
    const auto columns = static_cast<int>(row.size());
    T largest = 0;
    for (const int column : group.each(columns)) largest = max(largest, abs(T{row[column]}));
    const T prescale = UnitScale<T>::prescale_for(group.max(largest));
    for (const int lane : group.each(kUnitLanes)) {
      Wide<T> sum{};
      for (const int column : Range(lane, columns, kUnitLanes)) {
        sum += UnitScale<T>::square(T{row[column]} * prescale);
      }
      lane_sums[lane] = sum;
    }
    group.barrier();
    return UnitScale<T>::from_lanes(columns, prescale,
                                    [&](int lane) -> Wide<T> { return lane_sums[lane]; });
  }
};

}  // namespace smalt::kmeans
