// How the members of a launch share the lines of a reduction. A line is the elements that give one
// result, a team is the members that take it together, and a long line is split among several.
#pragma once

#include "kernels/tensor/fold.hpp"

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

// A member's place in one task: a block of units, and a split of their lines.
class Seat {
 public:
  SMALT_INLINE Seat(const Group& group, const Division& division, bool along, i64 task)
      : group_(group), division_(division), along_(along) {
    // Neighbouring members read neighbouring memory.
    const int low_bits = along ? division.member_bits : division.team_bits;
    const int low = group.rank() & ((1 << low_bits) - 1);
    const int high = group.rank() >> low_bits;
    rank_ = along ? low : high;
    split_ = division.splits > 1 ? quotient(task, division.blocks()) : 0;
    unit_ = ((task - split_ * division.blocks()) << division.team_bits) + (along ? high : low);
    busy_ = unit_ < division.units && is_in_a_team();
  }

  // A CPU's thread takes neighbouring tasks; elsewhere a group has one.
  static SMALT_INLINE Range<i64> tasks_of(const Group& group, const Division& division) {
    const i64 tasks = division.blocks() * division.splits;
    const i64 share = tasks > group.count() ? quotient(tasks - 1, group.count()) + 1 : 1;
    return {group.index() * share, min((group.index() + 1) * share, tasks), 1};
  }

  // Whether this member writes what belongs to the lines as a whole.
  SMALT_INLINE bool leads() const { return busy_ && rank_ == 0 && split_ == 0; }

 protected:
  // This member's part of `count` steps from `first` on.
  SMALT_INLINE Range<i64> own(i64 first, i64 count, i64 limit) const {
    return {first + rank_, busy_ ? min(first + count, limit) : 0, i64{1} << division_.member_bits};
  }

  // Gives every member of the team the fold of all their values, lane by lane.
  template <class T, int Lanes>
  SMALT_INLINE void fold_members(Fold how, T (&values)[Lanes]) const {
    if (along_ && division_.member_bits > Division::kWarpBits) {
      values[0] = group_.reduce(values[0], [&](T a, T b) { return folded(how, a, b); });
      return;
    }
    // A butterfly: each member combines its values with those of partners ever further away.
    const int nearest = along_ ? 1 : 1 << division_.team_bits;
    SMALT_ROLLED
    for (int distance = nearest; distance < nearest << division_.member_bits; distance *= 2) {
#ifdef __CUDACC__
      if (along_ || distance < 1 << Division::kWarpBits) {
        for_lanes<Lanes>(Lanes, [&](int i) {
          values[i] = folded(how, values[i], __shfl_xor_sync(~0U, values[i], distance));
        });
        continue;
      }
#endif
      const int size = group_.size();
      const View<T> shared = group_.as_part(0, 1).template scratch<T>(i64{size} * Lanes);
      const int partner = is_in_a_team() ? group_.rank() ^ distance : group_.rank();
      for_lanes<Lanes>(Lanes, [&](int i) { shared[i * size + group_.rank()] = values[i]; });
      group_.barrier();
      for_lanes<Lanes>(
          Lanes, [&](int i) { values[i] = folded<T>(how, values[i], shared[i * size + partner]); });
      group_.barrier();
    }
  }

  const Group& group_;
  const Division& division_;
  bool along_;
  bool busy_;
  int rank_;
  i64 split_;
  i64 unit_;

 private:
  SMALT_INLINE bool is_in_a_team() const {
    return group_.rank() >> division_.member_bits >> division_.team_bits == 0;
  }
};

}  // namespace smalt::tensor
