// Divides a reduction's lines among teams, and splits them where they are few or long.
#pragma once

#include <bit>

#include "kernels/tensor/division.hpp"
#include "smalt/queue.hpp"

namespace smalt::tensor {

// Whether teams should go along lines, or else across them. A CPU's runs are long, so it goes along
// only long lines.
inline bool goes_along(bool is_serial, bool has_adjacent_elements, i64 lines, i64 length) {
  constexpr i64 kLong = 32;
  constexpr i64 kFew = 8;
  if (has_adjacent_elements && length >= (is_serial ? kLong : kFew)) return true;
  return length >= kLong && lines < kFew;
}

class Divider {
 public:
  Divider(const DeviceInfo& device, i64 units, bool along, int largest_group)
      : device_(device),
        units_(units),
        along_(along),
        group_bits_(bits_for(std::min(device_.max_group_size, largest_group) + 1) - 1) {}

  // A CPU splits by the shape alone, so that its sums depend on no thread count. Other devices
  // split until they are full, unless the steps only merge parts and are not worth another launch.
  Division divide(i64 steps, bool merges) const {
    constexpr i64 kWorthASplit = 16;  // Steps of one member.
    constexpr i64 kFewestInASplit = 8;
    Division division{.units = units_, .steps = steps};
    i64 each = kLongestSum;
    if (group_bits_ > 0) {
      form_teams(division, group_bits_);
      const i64 alone = ceil_div(steps, i64{1} << division.member_bits);
      if (!merges && alone > kWorthASplit && units_ << division.member_bits < 2 * capacity()) {
        // Several rounds of smaller groups end more evenly than one round of large ones.
        if (along_) form_teams(division, std::min(group_bits_, kUsualGroupBits));
        each = std::clamp(units_ * steps / capacity() / (along_ ? 4 : 2), kFewestInASplit, each);
      }
    }
    division.splits = ceil_div(steps, each << division.member_bits);
    division.share = ceil_div(steps, division.splits);
    division.splits = ceil_div(steps, division.share);
    return division;
  }

  // `lane_bytes` is what a member exchanges with its team at once.
  LaunchShape shape_of(const Division& division, i64 elements, i64 lane_bytes) const {
    const i64 tasks = division.blocks() * division.splits;
    if (device_.max_group_size == 1) {
      constexpr i64 kCostOfATask = 256;
      return shape_for_items(device_, tasks, kCostOfATask + elements / tasks);
    }
    const int size =
        round_up(1 << (division.member_bits + division.team_bits), device_.min_group_size);
    return {std::min<i64>(tasks, 1 << 30), size, size * lane_bytes};
  }

 private:
  static constexpr int kUsualGroupBits = 8;
  // The most steps that one member takes in turn, which bounds the error of a float's sum.
  static constexpr i64 kLongestSum = 256;

  static int bits_for(i64 count) {
    return std::bit_width(static_cast<u64>(std::max<i64>(count, 1) - 1));
  }

  i64 capacity() const {
    return i64{device_.compute_units} *
           std::max(device_.throughput.members_per_unit, device_.max_group_size);
  }

  void form_teams(Division& division, int group_bits) const {
    const i64 steps = division.steps;
    const i64 filling = ceil_div(capacity(), units_);
    const int usual_bits = std::min(group_bits, kUsualGroupBits);
    if (along_) {
      // A few steps for each member repay the fold, which is cheapest within a warp.
      const i64 coalescing =
          std::max(std::min<i64>(steps / 4, 1 << Division::kWarpBits), steps / 8);
      const int bits =
          std::min(bits_for(std::max(coalescing, std::min(filling, steps))), group_bits);
      division.member_bits = bits;
      division.team_bits = bits > Division::kWarpBits ? 0 : usual_bits - bits;
    } else {
      // Eight runs side by side fill a cache line. Sixteen are better, unless many would idle.
      const int beside =
          std::min({bits_for(units_), units_ % 16 == 0 || units_ > 64 ? 4 : 3, group_bits / 2});
      division.member_bits = std::min(bits_for(std::min(filling, steps / 4)), group_bits - beside);
      division.team_bits = std::max(beside, usual_bits - division.member_bits);
    }
  }

  const DeviceInfo& device_;
  i64 units_;
  bool along_;
  int group_bits_;
};

}  // namespace smalt::tensor
