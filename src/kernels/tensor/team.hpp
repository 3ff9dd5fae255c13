// A team's walk over the lines of a reduction.
#pragma once

#include "kernels/tensor/division.hpp"
#include "kernels/tensor/map.hpp"

namespace smalt::tensor {

// One member's view of its team's task. A line's values are held in lanes, so that they vectorise
// on a CPU and stay in registers elsewhere: across lines a lane is a line, and along a line the
// lanes are folded at the end.
template <class T, class Plan, int Lanes>
class Team : public Seat {
 public:
  static constexpr int kRun = Plan::kRun;
  using Runs = T[kMaxInputs][kRun];
  using Values = T[Lanes];

  SMALT_INLINE Team(const Group& group, const Walk& walk, const Division& division, bool along,
                    i64 task)
      : Seat(group, division, along, task), walk_(walk) {
    origin_ = walk.start(Plan::layout(walk));
    if (along) {
      Plan::advance(walk, origin_, unit_, walk.layout.near, walk.layout.rank);
    } else {
      lines_ = Plan::enter_run(walk, origin_, unit_);
    }
    width_ = Lanes != kSerialRun ? Lanes
             : along             ? static_cast<int>(walk.longest_run(kLanesAlong))
                                 : lines_;
  }

  template <class Body>
  SMALT_INLINE void for_each_lane(const Body& body) const {
    for_lanes<Lanes>(Lanes == kSerialRun ? width_ : Lanes, body);
  }

  // Calls body(element, lane) for the first `count` of a run.
  template <class Body>
  SMALT_INLINE void for_each_element(int count, const Body& body) const {
    if constexpr (Lanes == kSerialRun) {
      const int width = width_;
      for (int first = 0; first < count; first += width) {
        for_lanes<kRun>(min(width, count - first),
                        [&](int i) SMALT_LOOP_BODY { body(first + i, i); });
      }
    } else {
      for_lanes<kRun>(count, [&](int i) { body(i, Lanes == 1 ? 0 : i); });
    }
  }

  // Gives each lane what value(lane) returns for its line.
  template <class Value>
  SMALT_INLINE void fill(Values& values, const Value& value) const {
    if (!along_) return for_each_lane([&](int i) SMALT_LOOP_BODY { values[i] = value(i); });
    const T common = value(0);
    for_each_lane([&](int i) { values[i] = common; });
  }

  // Gives each lane the fold of all its line's lanes, in all the team's members.
  SMALT_INLINE void fold(Fold how, Values& values) const {
    with_fold<T>(how, [&](auto combine) {
      for (int half = min(Lanes, +kLanesAlong) / 2; along_ && half > 0; half /= 2) {
        for_lanes<Lanes>(min(width_ - half, half),
                         [&](int i) { values[i] = combine(values[i], values[i + half]); });
      }
    });
    if constexpr (target::Member::kSerial) {
      if (along_) fill(values, [&](int) { return values[0]; });
    } else {
      fold_members(how, values);
    }
  }

  // Calls visit(cursor, count) for this member's runs of the split.
  template <class Visit>
  SMALT_INLINE void for_each_run(const Visit& visit) const {
    SMALT_ROLLED
    for (const i64 step : own(split_ * division_.share, division_.share, division_.steps)) {
      Cursor cursor = origin_;
      int count = lines_;
      if (along_) {
        count = Plan::enter_run(walk_, cursor, step);
      } else {
        Plan::advance(walk_, cursor, step, walk_.layout.near, walk_.layout.rank);
      }
      visit(cursor, count);
    }
  }

  // Adds the elements, by add_run(cursor, count), or else the earlier parts, to a summary from
  // summaries.hpp. Returns whether that is then of the whole line; if not, it has become a part.
  template <class Summary, class AddRun>
  SMALT_INLINE bool summarise(Summary& summary, const AddRun& add_run) const {
    constexpr int kValues = Summary::kValues;
    const bool whole = division_.parts.empty();
    const auto place = [&](i64 split, int value, int i) {
      return ((split * kValues + value) * division_.part_width + i) * division_.units + unit_;
    };
    for_each_lane([&](int i) { summary.clear(i); });
    if (division_.earlier_splits == 0) {
      for_each_run(add_run);
    } else {
      const View<const T> parts = division_.earlier_parts.template as<const T>();
      const i64 count = division_.earlier_splits;
      SMALT_ROLLED
      for (const i64 split :
           whole ? own(0, count, count) : own(split_ * division_.share, division_.share, count)) {
        for_lanes<Lanes>(lines_, [&](int i) {
          summary.add_part(i, [&](int value) -> T { return parts[place(split, value, i)]; });
        });
      }
    }
    summary.combine(*this);
    if (whole || !busy_ || rank_ != 0) return whole;
    const View<T> parts = division_.parts.template as<T>();
    for_indices<kValues>(0, kValues, [&](int value) {
      for_lanes<Lanes>(lines_,
                       [&](int i) { parts[place(split_, value, i)] = summary.values[value][i]; });
    });
    return false;
  }

  // For operands that have one value for each line.
  SMALT_INLINE void load_lines(Runs& runs, u32 wanted) const {
    Plan::load(walk_, origin_, lines_, runs, wanted);
  }
  template <int K, class Value>
  SMALT_INLINE void put_lines(const Value& value) const {
    alignas(64) T run[kRun];
    for_each_element(Lanes == kSerialRun ? lines_ : kRun,
                     [&](int i, int lane) { run[i] = value(lane); });
    Plan::template put<K>(walk_, origin_, lines_, run);
  }

 private:
  static constexpr int kLanesAlong = 64;  // On a CPU: enough to hide latency, and quick to fold.

  const Walk& walk_;
  int lines_ = 1;  // In the unit.
  int width_;      // The lanes in use.
  Cursor origin_;
};

}  // namespace smalt::tensor
