// Skipping rows that cannot have changed cluster. A row's lead is how much nearer its centre was
// than any other at its last search, less what the centres have moved since. See FilterBound::lead.
#pragma once

#include "kernels/kmeans/filter.hpp"

namespace smalt::kmeans {

template <class T>
struct Leads {
  View<T> of_rows;
  View<const T> losses;  // What this pass takes from a row, by its label + 1.

  // The row is due for a search unless this is positive. It errs on the low side.
  SMALT_INLINE T after_pass(T lead, int label) const {
    return lead * (1 - Real<T>::kEpsilon) - losses[label + 1];
  }
};

// What a filter that works in T itself is given.
template <class T>
struct NativeSearch {
  Pass<T> pass;
  Frame<T> frame;
  FilterBound<T> bound;
  View<const T> framed;  // From FrameCentres.
  Leads<T> leads;

  NativeSearch slice(i64 first, i64 count) const {
    return {pass.slice(first, count),
            frame,
            bound,
            framed,
            {leads.of_rows.slice(first, count), leads.losses}};
  }
};

// A row loses what its own centre has moved since the last pass, and what the fastest other has.
// Runs as one group.
template <class T>
struct FindLosses {
  static constexpr const char* kHeader = "kernels/kmeans/leads.hpp";

  Pass<T> pass;
  Data<T> previous;  // The last pass's centres, with the frame's scale. They are updated.
  T margin;
  View<T> losses;

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    Fastest fastest{};
    for (const int centre : group.each(pass.centres.count)) {
      const T square = distance<Solo>(previous, centre, pass.centres[centre]);
      const T move = sqrt(square) * (1 + kDistanceError<T>)+margin;
      losses[centre + 1] = move;
      fastest = fastest + Fastest{move, 0};
    }
    fastest = group.sum(fastest);
    for (const int centre : group.each(pass.centres.count)) {
      const T move = losses[centre + 1];
      losses[centre + 1] = move + (move == fastest.first ? fastest.second : fastest.first);
    }
    if (group.rank() == 0) losses[0] = infinity<T>();
    for (const i64 at : group.each(pass.centres.values.size())) {
      previous.rows.template values<T>()[at] = pass.centres.values[at];
    }
  }

 private:
  struct Fastest {
    T first;
    T second;

    SMALT_INLINE Fastest operator+(Fastest other) const {
      return {max(first, other.first), max(min(first, other.first), max(second, other.second))};
    }
  };
};

}  // namespace smalt::kmeans
