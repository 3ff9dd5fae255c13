// Divides a reduction's lines among teams, and splits them where they are few or long.
#include "tensor/reduction.hpp"

#include <bit>

namespace smalt::tensor {
namespace {

// The most steps that one member takes in turn, which bounds the error of a float's sum.
constexpr i64 kLongestSum = 256;

int bits_for(i64 count) { return std::bit_width(static_cast<u64>(std::max<i64>(count, 1) - 1)); }

class Divider {
 public:
  Divider(const Queue& queue, i64 units, bool along, int largest_group)
      : device_(queue.device().info()),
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

// A CPU's runs are long, so it goes along only long lines.
bool goes_along(const Queue& queue, const Axes& axes) {
  constexpr i64 kLong = 32;
  constexpr i64 kFew = 8;
  const i64 length = axes.elements(true);
  if (axes.starts_marked() && length >= (is_serial(queue) ? kLong : kFew)) return true;
  return length >= kLong && axes.elements(false) < kFew;
}

template <class T>
void launch_in(const Queue& queue, const Lines& lines, const Axes& axes) {
  const bool along = goes_along(queue, axes);
  const auto& [length, epsilon, momentum] = lines.settings;
  Reduce<T> kernel{{lines.function.number, axes.walk(lines.type, along)},
                   {lines.statistic, lines.fold, along},
                   {},
                   {T(length), T(epsilon), T(momentum)}};
  Walk& walk = kernel.expression.walk;
  const Choice choice = specialise(queue, Specialisation::Form::reduce, lines.function, lines.type,
                                   walk, kernel.reduction);
  const i64 runs = walk.runs(choice.run);
  const Divider divider(queue, along ? walk.far_count : runs, along, choice.largest_group);
  const int width = along ? 1 : static_cast<int>(std::min<i64>(choice.run, walk.sizes[0]));

  Buffer<u8> parts;
  i64 part_count = 0;
  const auto launch = [&](const Division& division, bool makes_parts) {
    const i64 values = lines.statistic == Statistic::fold ? 1 : Moments<T, 1>::kValues;
    Buffer<u8> made(queue, makes_parts
                               ? division.splits * division.units * width * values * i64{sizeof(T)}
                               : 0);
    kernel.division = division;
    kernel.division.earlier_splits = std::exchange(part_count, division.splits);
    kernel.division.earlier_parts = parts.view();
    kernel.division.parts = made.view();
    kernel.division.part_width = width;
    const i64 elements = division.units * division.steps * (along ? choice.run : width);
    queue.launch(choice.kernel != nullptr ? *choice.kernel : kernel_of<Reduce<T>>(), kernel,
                 divider.shape_of(division, elements, (along ? 1 : choice.run) * i64{sizeof(T)}));
    parts = std::move(made);
  };

  const Division division = divider.divide(along ? runs : walk.far_count, false);
  launch(division, division.splits > 1);
  if (division.splits == 1) return;
  // Each split that applies the summary merges the parts for itself, once they are few.
  const bool applies = applies_to_elements(lines.statistic);
  while (part_count > (applies ? std::max<i64>(division.share / 4, 1) : 1)) {
    const Division merging = divider.divide(part_count, true);
    launch(merging, applies || merging.splits > 1);
  }
  if (applies) launch(division, false);
}

}  // namespace

void launch_lines(const Queue& queue, const Lines& lines, const Tensor& result, Inputs inputs) {
  u32 reduced = 0;
  for (int d = 0; d < lines.shape.size(); ++d) {
    const int own = d - (lines.shape.size() - lines.per_line.size());
    if (own < 0 || lines.per_line[own] == 1) reduced |= 1U << d;
  }
  const Axes axes(lines.shape, result, inputs, reduced);
  with_compute_type(lines.type, [&]<class T>(T) { launch_in<T>(queue, lines, axes); });
}

void reduce(const Queue& queue, Fold fold, const Function& function, const Tensor& result,
            Inputs inputs, i64 divisor) {
  const Dims shape = common_shape(result, inputs);
  const DType type = type_for(queue, function, result, inputs, DType::int64);
  if (result.count() == 0) return;
  if (shape.product() == 0) {
    return with_compute_type(type, [&]<class T>(T) {
      copy(queue, result, divisor == 0 ? Input(not_a_number<double>()) : Input(identity<T>(fold)));
    });
  }
  launch_lines(
      queue,
      {Statistic::fold, fold, function, type, shape, result.sizes, {static_cast<double>(divisor)}},
      result, inputs);
}

}  // namespace smalt::tensor
