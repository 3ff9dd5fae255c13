// Hamerly bounds, which let a pass skip the rows that cannot have changed cluster.
//
// Hamerly's algorithm keeps, for each row, an upper bound on the distance to its own centre and a
// lower bound on the distance to every other. While the lower exceeds the upper, the label stands.
// Only their difference is needed here, so a row stores one number, its gap. A search sets it to
// FilterBound::hamerly_gap, and each later pass subtracts how far the centres have moved.
#pragma once

#include "kernels/kmeans/filter.hpp"

namespace smalt::kmeans {

template <class T>
struct HamerlyBounds {
  View<T> gaps;          // For each row, in the frame's units. Zero forces a search.
  View<const T> drifts;  // What this pass subtracts from a row's gap, at its label + 1.

  // The row must be searched unless this is positive. The factor covers the rounding.
  SMALT_INLINE T after_pass(T gap, int label) const {
    return gap * (1 - Real<T>::kEpsilon) - drifts[label + 1];
  }
};

// The arguments of a search that reads the rows where they lie, and keeps Hamerly bounds.
template <class T>
struct NativeSearch {
  Pass<T> pass;
  Frame<T> frame;
  FilterBound<T> bound;
  View<const T> framed;  // The centres, from FrameCentres.
  HamerlyBounds<T> hamerly;

  NativeSearch slice(i64 first, i64 count) const {
    return {pass.slice(first, count),
            frame,
            bound,
            framed,
            {hamerly.gaps.slice(first, count), hamerly.drifts}};
  }
};

// How far a centre is from that row of `previous`, rounded up.
template <class T>
SMALT_INLINE T move_of(int centre, const Centres<T>& centres, const Data<T>& previous, T floor) {
  return sqrt(distance<Solo>(previous, centre, centres[centre])) * (1 + kDistanceError<T>)+floor;
}

// Fills HamerlyBounds::drifts. By the triangle inequality, a row's upper bound grows by what its
// own centre has moved since the last pass, and its lower bound falls by the most that any other
// has moved. Runs as one group.
template <class T>
struct MeasureDrift {
  static constexpr const char* kHeader = "kernels/kmeans/hamerly.hpp";

  Pass<T> pass;
  Data<T> previous;  // The last pass's centres, with the frame's scale. They are updated.
  T distance_floor;
  View<T> drifts;
  View<const T> moves = {};  // Each centre's own, if they are known. `previous` is then not used.

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    // Each centre's move, rounded up, and the two largest of them.
    TwoLargest largest{};
    for (const int centre : group.each(pass.centres.count)) {
      const T move = moves.empty() ? move_of(centre, pass.centres, previous, distance_floor)
                                   : T{moves[centre]};
      drifts[centre + 1] = move;
      largest = largest + TwoLargest{move, 0};
    }
    largest = group.sum(largest);
    // Add the largest move among the other centres.
    for (const int centre : group.each(pass.centres.count)) {
      const T move = drifts[centre + 1];
      drifts[centre + 1] = move + (move == largest.first ? largest.second : largest.first);
    }
    // A row with label -1 is always searched.
    if (group.rank() == 0) drifts[0] = infinity<T>();
    for (const i64 at : group.each(moves.empty() ? pass.centres.values.size() : 0)) {
      previous.rows.template values<T>()[at] = pass.centres.values[at];
    }
  }

 private:
  struct TwoLargest {
    T first;
    T second;

    // Merges two pairs, so that Group::sum finds the two largest of all.
    SMALT_INLINE TwoLargest operator+(TwoLargest other) const {
      return {max(first, other.first), max(min(first, other.first), max(second, other.second))};
    }
  };
};

}  // namespace smalt::kmeans
