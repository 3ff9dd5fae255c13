// The reductions of a fused kernel: a team's passes over its lines.
#pragma once

#include "kernels/tensor/fused/run.hpp"

namespace smalt::tensor::fused {

// The kernel's reduction number `Number`. Across lines a lane is a line. Along a line a CPU keeps a
// partial result in each lane, so that its loop vectorises.
template <Plan P, int Number, class T, Fold How>
struct Total {
  static constexpr bool kAlong = P.sweep == Sweep::along;
  static constexpr int kLanes = kAlong && P.spacing != Spacing::consecutive ? 1 : P.run;

  T lanes[kLanes];

  SMALT_INLINE Total() {
    for (T& lane : lanes) lane = identity<T>(How);
  }

  SMALT_INLINE void add(int i, T value) {
    T& lane = lanes[kLanes == 1 ? 0 : i];
    lane = folded(How, lane, value);
  }

  // Once the pass is over.
  SMALT_INLINE T operator[](int i) const { return lanes[kAlong ? 0 : i]; }
};

template <Plan P>
class Task : public Seat {
  static constexpr bool kAlong = P.sweep == Sweep::along;
  static constexpr int kLines = kAlong ? 1 : P.run;  // In a unit.

 public:
  using Lines = Run<P, kLines>;

  SMALT_INLINE Task(const Group& group, const Arguments<P>& arguments, i64 task)
      : Seat(group, arguments.schedule.division, kAlong, task), arguments_(arguments) {}

  // Calls visit(run) for this member's runs of the split.
  template <class Visit>
  SMALT_INLINE void for_each_run(const Visit& visit) const {
    Run<P> run = first_of_unit<P.run>();
    SMALT_ROLLED
    for (const i64 step : own(split_ * division_.share, division_.share, division_.steps)) {
      if constexpr (kAlong) {
        run.template enter_run<P.rank()>(arguments_, static_cast<Index>(step));
      } else {
        run.template enter<P.kept_rank, P.rank()>(arguments_, static_cast<Index>(step));
      }
      visit(run);
    }
  }

  // Makes pass number `pass`, in which visit(run) adds to the totals. Returns whether they are then
  // of whole lines; if not, they have become parts, and a later launch goes on.
  template <class Visit, class... Totals>
  SMALT_INLINE bool reduce(int pass, const Visit& visit, Totals&... totals) const {
    const bool is_past = pass < arguments_.schedule.phase;
    if (is_past) {
      (add_parts(totals), ...);
    } else {
      for_each_run(visit);
    }
    (combine(totals), ...);
    if (is_past || division_.parts.empty()) return true;
    if (busy_ && rank_ == 0) (store_part(totals), ...);
    return false;
  }

  // Calls visit(lines) in one member of all those that took these lines.
  template <class Visit>
  SMALT_INLINE void for_lines(const Visit& visit) const {
    if (leads()) visit(first_of_unit<kLines>());
  }

 private:
  using Index = typename Run<P>::Index;

  template <int N>
  SMALT_INLINE Run<P, N> first_of_unit() const {
    Run<P, N> run;
    if constexpr (kAlong) {
      run.template enter<0, P.kept_rank>(arguments_, static_cast<Index>(unit_));
    } else {
      run.template enter_run<P.kept_rank>(arguments_, static_cast<Index>(unit_));
    }
    return run;
  }

  template <int Number, class T, Fold How>
  SMALT_INLINE void combine(Total<P, Number, T, How>& total) const {
    if constexpr (P.spacing != Spacing::consecutive) {
      fold_members(How, total.lanes);
    } else if constexpr (kAlong) {
      SMALT_UNROLL
      for (int half = P.run / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) total.add(i, total.lanes[i + half]);
      }
    }
  }

  // Each total has room for 8 bytes in each lane of each unit of each split.
  template <int Number, class T>
  SMALT_INLINE View<T> part(i64 split) const {
    const i64 lanes = division_.units * kLines;
    const i64 first = Number * division_.earlier_splits * lanes * (8 / i64{sizeof(T)});
    return division_.parts.template as<T>().slice(first + split * lanes + unit_ * kLines, kLines);
  }

  template <int Number, class T, Fold How>
  SMALT_INLINE void store_part(const Total<P, Number, T, How>& total) const {
    const View<T> to = part<Number, T>(split_);
    for_lanes<kLines>(kLines, [&](int i) { to[i] = total[i]; });
  }

  template <int Number, class T, Fold How>
  SMALT_INLINE void add_parts(Total<P, Number, T, How>& total) const {
    SMALT_ROLLED
    for (const i64 split : own(0, division_.earlier_splits, division_.earlier_splits)) {
      const View<T> from = part<Number, T>(split);
      for_lanes<kLines>(
          kLines, [&](int i) { total.add(kAlong ? static_cast<int>(split % P.run) : i, from[i]); });
    }
  }

  const Arguments<P>& arguments_;
};

}  // namespace smalt::tensor::fused
