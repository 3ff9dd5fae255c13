// Renews Hamerly gaps that only a few centres have used up.
//
// Late in a fit most centres stay where they are, but a gap pays for the longest move of all. So
// the centres that moved farthest, the movers, are scored afresh, and the gap pays only for the
// others. This is Yinyang k-means' group filter, with two groups that are chosen for each pass.
#pragma once

#include "backends/cpu/kmeans/assign.hpp"

namespace smalt::cpu {

// Finds how far each centre has moved, and keeps a copy of it for the next pass.
template <class T>
struct MeasureMoves {
  static constexpr const char* kVariant = "vector";

  kmeans::Centres<T> centres;
  kmeans::Data<T> previous;  // With the frame's scale.
  View<T> moves;
  View<T> copy;

  void operator()(Group& group) const {
    const T floor = kmeans::FilterBound<float>::native(centres.columns).distance_floor;
    for (const i64 item : group.items(centres.count)) {
      const auto centre = static_cast<int>(item);
      moves[centre] = kmeans::move_of(centre, centres, previous, floor);
      std::copy_n(centres[centre].coordinates.data(), centres.columns,
                  &copy[item * centres.columns]);
    }
  }
};

// Leaves each gap as it stands after this pass, so the search that follows must subtract no more.
template <class T>
struct RenewGaps {
  using Rows = Panel<T, float>;

  kmeans::Data<T> data;
  View<const i32> labels;
  kmeans::HamerlyBounds<T> hamerly;
  kmeans::Frame<T> frame;
  kmeans::Centres<T> centres;
  kmeans::Centres<T> previous;
  View<const T> moves;     // Of each centre, rounded up.
  View<const i32> places;  // Of each centre among the movers, or -1.
  Filter<float> movers;
  T calm_move;  // The longest among the other centres.

  static constexpr i64 scratch_bytes(i64 columns, i64 movers) {
    return Rows::scratch_bytes(columns) + Rows::minima_size(movers) * i64{sizeof(float)};
  }

  void operator()(Group& group) const {
    Rows panel(group, movers, frame, centres.columns);
    float* const minima = group.scratch<float>(Rows::minima_size(movers.count)).data();
    for_each_panel<kRows>(
        group, data.rows.rows,
        [&](DueRows rows) { return rows.append([&](i64 row) { return is_renewable(row); }); },
        [&](const i32* rows, int count) {
          panel.find_minima(data.rows, rows, count, minima);
          renew(rows, min(count, kRows), panel, minima);
        });
  }

 private:
  static constexpr int kRows = Rows::kRows;
  static constexpr int kCentres = Rows::kCentres;

  // If so, its gap has paid for the calm centres. If not, it has paid for all.
  SMALT_INLINE bool is_renewable(i64 row) const {
    const T usual = hamerly.after_pass(hamerly.gaps[row], labels[row]);
    const T calm = hamerly.gaps[row] * (1 - kmeans::Real<T>::kEpsilon) - calm_move;
    const bool renews = !(usual > 0) & (calm > 0) & (labels[row] >= 0);
    hamerly.gaps[row] = renews ? calm : usual;
    return renews;
  }

  SMALT_OUTLINED void renew(const i32* rows, int count, const Rows& panel, float* minima) const {
    // Every mover but a row's own centre is in another slot or in another run.
    for (int lane = 0; lane < count; ++lane) {
      const int place = places[labels[rows[lane]]];
      if (place < 0) continue;
      minima[place % kCentres * kRows + lane] = infinity<float>();
      minima[i64{kCentres + place / kCentres} * kRows + lane] = infinity<float>();
    }
    float least[kRows];
    std::ranges::fill(least, movers.bound.range * movers.bound.range);
    for (i64 line = 0; line < kCentres + movers.runs(); ++line) {
      SMALT_VECTORISE
      for (int lane = 0; lane < kRows; ++lane)
        least[lane] = min(least[lane], minima[line * kRows + lane]);
    }

    const kmeans::Data<T> framed{data.rows, {}, frame.scale, 1};
    const T floor = movers.bound.distance_floor;
    for (int lane = 0; lane < count; ++lane) {
      const i32 row = rows[lane];
      const int label = labels[row];
      const auto distance_to = [&](const kmeans::Centres<T>& points) {
        return sqrt(kmeans::distance<kmeans::Solo>(framed, row, points[label]));
      };
      const T upper = distance_to(centres) * (1 + kmeans::kDistanceError<T>)+floor;
      // With many columns, a centre's move takes it hardly any farther from a given row.
      T growth = moves[label];
      if (growth > calm_move / 4) {
        const T before = distance_to(previous) * (1 - kmeans::kDistanceError<T>)-floor;
        if (is_finite(before)) growth = min(growth, upper - before);
      }
      const T beyond = movers.gap_beyond(static_cast<float>(upper), least[lane],
                                         panel.norms()[lane], panel.residuals()[lane]);
      const T calm = hamerly.gaps[row] * (1 - kmeans::Real<T>::kEpsilon) - growth;
      hamerly.gaps[row] = beyond > 0 && calm > 0 ? min(beyond, calm) : 0;
    }
  }
};

}  // namespace smalt::cpu
