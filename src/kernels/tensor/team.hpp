// How the members of a launch share the lines of a reduction. A line is the elements that give one
// result, a team is the members that take it together, and a long line is split among several.
#pragma once

#include "kernels/tensor/map.hpp"

namespace smalt::tensor {

// Going `along` lines, a walk's near dimensions are the reduced ones: a team takes one line, a run
// at each step. Going across them, the near dimensions are the kept ones: a team takes a run of
// lines, and an element of each at each step. Either way, that is the team's unit.
struct Division {
  static constexpr int kWarpBits = 5;  // Along lines, a larger team than this is a whole group.

  i64 units = 1;
  i64 steps = 1;        // Of a whole unit.
  int member_bits = 0;  // A team has 2^member_bits members,
  int team_bits = 0;    // and a group 2^team_bits teams. Any further members idle.
  i64 splits = 1;
  i64 share = 1;  // The steps, or the earlier parts, in each split.
  // A split's summary is a part. If an earlier launch made parts, this one reads them in place of
  // the elements. If this one makes parts, it does nothing else.
  i64 earlier_splits = 0;
  View<u8> earlier_parts;
  View<u8> parts;
  int part_width = 1;  // The lines in a unit, at most.

  constexpr i64 blocks() const { return (units + (i64{1} << team_bits) - 1) >> team_bits; }
};

// One member's view of its team's task. A line's values are held in lanes, so that they vectorise
// on a CPU and stay in registers elsewhere: across lines a lane is a line, and along a line the
// lanes are folded at the end.
template <class T, class Plan, int Lanes>
class Team {
 public:
  static constexpr int kRun = Plan::kRun;
  using Runs = T[kMaxInputs][kRun];
  using Values = T[Lanes];

  SMALT_INLINE Team(const Group& group, const Walk& walk, const Division& division, bool along,
                    i64 task)
      : group_(group), walk_(walk), division_(division), along_(along) {
    // Neighbouring members read neighbouring memory.
    const int low_bits = along ? division.member_bits : division.team_bits;
    const int low = group.rank() & ((1 << low_bits) - 1);
    const int high = group.rank() >> low_bits;
    rank_ = along ? low : high;
    split_ = division.splits > 1 ? quotient(task, division.blocks()) : 0;
    unit_ = ((task - split_ * division.blocks()) << division.team_bits) + (along ? high : low);
    busy_ = unit_ < division.units && is_in_a_team();
    origin_ = walk.start(Plan::layout(walk));
    if (along) {
      Plan::advance(walk, origin_, unit_, walk.layout.near, walk.layout.rank);
    } else {
      lines_ = Plan::enter_run(walk, origin_, unit_);
    }
    width_ = Lanes != kSerialRun ? Lanes
             : along             ? static_cast<int>(min(walk.sizes[0], +kLanesAlong))
                                 : lines_;
  }

  // Whether this member writes what belongs to the lines as a whole.
  SMALT_INLINE bool leads() const { return busy_ && rank_ == 0 && split_ == 0; }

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
      for (int half = min(Lanes, int{kLanesAlong}) / 2; along_ && half > 0; half /= 2) {
        for_lanes<Lanes>(min(width_ - half, half),
                         [&](int i) { values[i] = combine(values[i], values[i + half]); });
      }
    });
    if constexpr (target::Member::kSerial) {
      if (along_) fill(values, [&](int) { return values[0]; });
    } else if (along_ && division_.member_bits > Division::kWarpBits) {
      values[0] = group_.reduce(values[0], [&](T a, T b) { return folded(how, a, b); });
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
  static constexpr i64 kLanesAlong = 64;  // On a CPU: enough to hide latency, and quick to fold.

  SMALT_INLINE bool is_in_a_team() const {
    return group_.rank() >> division_.member_bits >> division_.team_bits == 0;
  }

  SMALT_INLINE Range<i64> own(i64 first, i64 count, i64 limit) const {
    return {first + rank_, busy_ ? min(first + count, limit) : 0, i64{1} << division_.member_bits};
  }

  // A butterfly: each member combines its values with those of partners ever further away.
  SMALT_INLINE void fold_members(Fold how, Values& values) const {
    const int nearest = along_ ? 1 : 1 << division_.team_bits;
    SMALT_ROLLED
    for (int distance = nearest; distance < nearest << division_.member_bits; distance *= 2) {
#ifdef __CUDACC__
      if (along_ || distance < 1 << Division::kWarpBits) {
        for_each_lane([&](int i) {
          values[i] = folded(how, values[i], __shfl_xor_sync(~0U, values[i], distance));
        });
        continue;
      }
#endif
      const int size = group_.size();
      const View<T> shared = group_.as_part(0, 1).template scratch<T>(i64{size} * Lanes);
      const int partner = is_in_a_team() ? group_.rank() ^ distance : group_.rank();
      for_each_lane([&](int i) { shared[i * size + group_.rank()] = values[i]; });
      group_.barrier();
      for_each_lane(
          [&](int i) { values[i] = folded<T>(how, values[i], shared[i * size + partner]); });
      group_.barrier();
    }
  }

  const Group& group_;
  const Walk& walk_;
  const Division& division_;
  bool along_;
  bool busy_;
  int rank_;
  int lines_ = 1;  // In the unit.
  int width_;      // The lanes in use.
  i64 split_;
  i64 unit_;
  Cursor origin_;
};

}  // namespace smalt::tensor
