// For rows that lie in a few groups far apart. One origin would be far from most of them, and a
// filter's errors grow with that distance. So each group gets an origin of its own, and a region
// around it whose radius is the filter's range. Regions do not overlap, so a centre outside a row's
// region is out of range for that row, and the filter's bound already allows for such centres.
#pragma once

#include "kernels/kmeans/nearest.hpp"

namespace smalt::kmeans {

inline constexpr int kRegionBits = 7;
inline constexpr int kMostRegions = 1 << kRegionBits;

// Gives each point the region that it lies in, if there is one. Any will do for the others, which
// then turn out to be out of range.
template <class T, class Team = Solo>
struct FindRegions {
  Matrix points;
  View<const T> origins;  // Row-major.
  T scale;
  T reach;  // More than the range, and less than half the distance between any two origins.
  View<u8> regions;

  void operator()(Group& group) const {
    const Spans tasks{points.rows, group.size() / Team::kSize};
    const auto last = static_cast<int>(origins.size() / points.columns) - 1;
    for (const i64 task : group.tasks(tasks.count())) {
      for (const i64 slot : team_rows<Team>(group, tasks.size(task))) {
        const i64 point = tasks.first(task) + slot;
        int region = 0;
        while (region < last && !is_within(point, region)) ++region;
        if (Team::rank() == 0) regions[point] = static_cast<u8>(region);
      }
    }
  }

 private:
  // Most origins are ruled out by the first few columns.
  SMALT_INLINE bool is_within(i64 point, int region) const {
    constexpr int kSteps = 4;
    const auto columns = static_cast<int>(points.columns);
    T square = 0;
    for (int first = 0; first < columns; first += kSteps * Team::kSize) {
      T sum = 0;
      SMALT_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int wanted = first + step * Team::kSize + Team::rank();
        const int column = min(wanted, columns - 1);
        const T origin = origins[i64{region} * columns + column];
        const T difference = (element<T>(points, point, column) - origin) * scale;
        sum += wanted < columns ? difference * difference : 0;
      }
      square += team_sum<Team>(sum);
      if (!(square < reach * reach)) return false;
      if constexpr (kVectorWidth > 1) {  // A CPU takes them all in vectors sooner than the rest.
        const PointAt<T> origin{origins.slice(i64{region} * columns, columns)};
        return distance<Solo>(Data<T>{points, {}, scale, 1}, point, origin) < reach * reach;
      }
    }
    return true;
  }
};

}  // namespace smalt::kmeans
