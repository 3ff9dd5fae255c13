#include "tensor/fusion/fusion.hpp"

#include <cstdio>
#include <cstring>

#include "smalt/backend/background.hpp"
#include "smalt/settings.hpp"
#include "tensor/choice.hpp"
#include "tensor/divider.hpp"
#include "tensor/fusion/source.hpp"

namespace smalt::tensor {

// A call's axes in the order of its kernel, with those merged that every operand walks as one.
class Fusion::Layout {
  using Kind = ExpressionGraph::Kind;

 public:
  Layout(const ExpressionGraph& graph, const DeviceInfo& device, const FusedCall& call)
      : graph_(graph), call_(call), is_serial_(is_serial(device)) {
    plan_.operands = static_cast<int>(graph.operands().size());
    plan_.numbers = static_cast<int>(graph.numbers().size());
    if (std::ssize(call.data) != plan_.operands || std::ssize(call.numbers) != plan_.numbers ||
        call.places.size() != call.data.size() * (call.sizes.size() + 1)) {
      throw std::invalid_argument(concat("this fused kernel takes ", plan_.operands,
                                         " operands and ", plan_.numbers, " numbers"));
    }
    order_axes();
    choose_runs(device);
  }

  const fused::Plan& plan() const { return plan_; }
  std::span<const Access> accesses() const { return accesses_; }
  i64 lines() const { return lines_; }
  i64 length() const { return length_; }
  i64 row_runs() const { return ceil_div(axes_[plan_.run_axis()].size, plan_.run); }
  // In all the axes of the run axis's kind.
  i64 runs() const {
    const i64 elements = plan_.sweep == fused::Sweep::along ? length_ : lines_;
    return elements == 0 ? 0 : elements / axes_[plan_.run_axis()].size * row_runs();
  }
  // The most members that a group may be asked to have.
  int largest_group() const {
    return plan_.sweep == fused::Sweep::map ? 256 : plan_.sweep == fused::Sweep::along ? 1024 : 512;
  }

  std::vector<int> key() const {
    std::vector key{static_cast<int>(plan_.sweep),
                    static_cast<int>(plan_.spacing),
                    plan_.run,
                    plan_.kept_rank,
                    plan_.reduced_rank,
                    int{plan_.is_huge}};
    for (const Access access : accesses_) key.push_back(static_cast<int>(access));
    return key;
  }

  // fused::Arguments, with room for the schedule.
  std::vector<i64> words() const {
    std::vector<i64> words(sizeof(fused::Schedule) / sizeof(i64));
    words.reserve(words.size() + (plan_.operands + 1) * (axes_.size() + 3) + plan_.numbers);
    for (const Axis& axis : axes_) words.push_back(axis.size);
    for (int k = 0; k < plan_.operands; ++k) {
      const bool moves = is_memory(k);
      words.insert(words.end(), {address(k), extent(k), moves ? 0 : start(k)});
      for (const Axis& axis : axes_) words.push_back(stride(k, axis));
    }
    for (int k = 0; k < plan_.numbers; ++k) {
      const auto [real, integer] = call_.numbers[k];
      const DType dtype = graph_.nodes()[graph_.numbers()[k]].dtype;
      words.push_back(dtype == DType::boolean   ? real != 0
                      : !is_floating(dtype)     ? integer
                      : dtype == DType::float64 ? bit_cast<i64>(real)
                                                : bit_cast<u32>(static_cast<float>(real)));
    }
    words.push_back(0);
    return words;
  }

 private:
  struct Axis {
    i64 size;
    int given;  // The call's axis that has its strides. None, if negative.
    bool is_reduced;
  };

  const ExpressionGraph::Node& operand(int k) const { return graph_.nodes()[graph_.operands()[k]]; }
  bool is_memory(int k) const {
    return operand(k).kind != Kind::position && operand(k).kind != Kind::draw;
  }
  i64 start(int k) const { return call_.places[k * (call_.sizes.size() + 1)]; }
  i64 stride(int k, const Axis& axis) const {
    return axis.given < 0 ? 0 : call_.places[k * (call_.sizes.size() + 1) + 1 + axis.given];
  }
  i64 address(int k) const {
    return reinterpret_cast<i64>(call_.data[k]) +
           (is_memory(k) ? start(k) * size_of(operand(k).dtype) : 0);
  }
  i64 extent(int k) const {
    i64 last = 0;
    for (const Axis& axis : axes_) last += std::max<i64>(axis.size - 1, 0) * stride(k, axis);
    return last + 1;
  }

  // Operands vote. A store counts more, since no cache gathers its pieces for free.
  bool is_faster(const Axis& one, const Axis& other) const {
    int votes = 0;
    for (int k = 0; k < plan_.operands; ++k) {
      const i64 own = stride(k, one);
      const i64 others = stride(k, other);
      if (!is_memory(k) || own == 0 || others == 0 || own == others) continue;
      votes += (own < others ? 1 : -1) * (operand(k).kind == Kind::store ? 3 : 2);
    }
    return votes > 0;
  }

  bool continues(const Axis& inner, const Axis& outer) const {
    for (int k = 0; k < plan_.operands; ++k) {
      if (stride(k, outer) != stride(k, inner) * inner.size) return false;
    }
    return true;
  }

  void order_axes() {
    std::vector<Axis> sorted;
    const int rank = static_cast<int>(call_.sizes.size());
    for (int d = rank - 1; d >= 0; --d) {
      const Axis axis{call_.sizes[d], d, d >= rank - call_.reduced_rank};
      (axis.is_reduced ? length_ : lines_) *= axis.size;
      if (axis.size == 1) continue;
      // Votes need not be transitive, so this is no job for std::sort.
      const auto slower =
          std::ranges::find_if(sorted, [&](const Axis& other) { return is_faster(axis, other); });
      sorted.insert(slower, axis);
    }
    plan_.kept_rank = append_axes(sorted, false);
    if (graph_.reductions() == 0) return;
    plan_.reduced_rank = append_axes(sorted, true);
    const bool starts_reduced = !sorted.empty() && sorted[0].is_reduced;
    plan_.sweep = goes_along(is_serial_, starts_reduced, lines_, length_) ? fused::Sweep::along
                                                                          : fused::Sweep::across;
  }

  // Returns how many there are, which is at least one.
  int append_axes(const std::vector<Axis>& sorted, bool reduced) {
    const auto first = std::ssize(axes_);
    for (const Axis& axis : sorted) {
      if (axis.is_reduced != reduced) continue;
      if (std::ssize(axes_) > first && continues(axes_.back(), axis)) {
        axes_.back().size *= axis.size;
      } else {
        axes_.push_back(axis);
      }
    }
    if (std::ssize(axes_) == first) axes_.push_back({1, -1, reduced});
    // A CPU's run must be long enough to repay finding its place.
    constexpr i64 kShortRun = 8;
    const auto own = axes_.begin() + first;
    if (is_serial_ && own->size < kShortRun) {
      const auto longest = std::ranges::max_element(own, axes_.end(), {}, &Axis::size);
      std::rotate(own, longest, longest + 1);
    }
    return static_cast<int>(axes_.end() - own);
  }

  // A GPU's run is 16 bytes of the widest operand.
  void choose_runs(const DeviceInfo& device) {
    constexpr int kRunAlong = 64;  // On a CPU: enough to hide latency, and quick to fold.
    const Axis& run_axis = axes_[plan_.run_axis()];
    int widest = 2;
    i64 offsets = run_axis.size;  // Of the runs, in elements, or'ed together.
    i64 largest = lines_ * length_;
    for (int k = 0; k < plan_.operands; ++k) {
      const i64 step = stride(k, run_axis);
      accesses_.push_back(step == 0   ? Access::repeated
                          : step == 1 ? Access::adjacent
                                      : Access::strided);
      largest = std::max(largest, start(k) + extent(k));
      if (!is_memory(k) || step == 0) continue;
      widest = std::max(widest, size_of(operand(k).dtype));
      if (step != 1) continue;
      offsets |= address(k) / size_of(operand(k).dtype);
      for (const Axis& axis : axes_) offsets |= &axis == &run_axis ? 0 : stride(k, axis);
    }
    plan_.is_huge = is_serial_ || largest >= kHugeCount;
    if (is_serial_) {
      plan_.run = plan_.sweep == fused::Sweep::along ? kRunAlong : kSerialRun;
    } else {
      plan_.run = 16 / widest;
      // Across lines, a team exchanges whole runs of totals.
      const i64 room = device.scratchpad_bytes / std::min(device.max_group_size, largest_group());
      while (plan_.sweep == fused::Sweep::across && plan_.run > 1 &&
             plan_.run * i64{sizeof(i64)} > room)
        plan_.run /= 2;
      plan_.spacing =
          offsets % plan_.run == 0 ? fused::Spacing::packed : fused::Spacing::interleaved;
    }
  }

  const ExpressionGraph& graph_;
  const FusedCall& call_;
  bool is_serial_;
  fused::Plan plan_;
  std::vector<Axis> axes_;
  std::vector<Access> accesses_;
  i64 lines_ = 1;
  i64 length_ = 1;
};

std::pair<const Kernel&, bool> Fusion::kernel_for(Device device, const Layout& layout) {
  std::vector<int> key = layout.key();
  const std::scoped_lock lock(mutex_);
  if (const auto found = kernels_.find(key); found != kernels_.end()) return {found->second, false};
  KernelSource source = fused_source(graph_, layout.plan(), layout.accesses());
  if (graph_.reductions() > 0) source.group_size = layout.largest_group();
  if (settings().print_compiled.get()) {
    std::fputs(concat("// ", source.name, " on ", device.name(), "\n", source.source, "\n").c_str(),
               stderr);
  }
  return {kernels_.try_emplace(std::move(key), std::move(source)).first->second, true};
}

void Fusion::prepare(Device device, const FusedCall& call) {
  for (const ExpressionGraph::Node& node : graph_.nodes()) require_type(device.queue(), node.dtype);
  const Layout layout(graph_, device.info(), call);
  if (layout.lines() == 0) return;
  const auto found = kernel_for(device, layout);
  if (!found.second) return;
  auto compiling =
      backend::in_background([kernel = &found.first, device] { kernel->load(device); });
  const std::scoped_lock lock(mutex_);
  preparations_.push_back(std::move(compiling));
}

void Fusion::finish_preparing() {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_future<void>> preparations = std::exchange(preparations_, {});
  lock.unlock();
  for (const std::shared_future<void>& preparation : preparations) {
    backend::wait_for_end(preparation);
    preparation.get();
  }
}

void Fusion::launch(const Queue& queue, const FusedCall& call) {
  const DeviceInfo& device = queue.device().info();
  const Layout layout(graph_, device, call);
  if (layout.lines() == 0) return;
  const Kernel& kernel = kernel_for(queue.device(), layout).first;
  const fused::Plan& plan = layout.plan();
  // An eager operator is about four nodes.
  const i64 work = layout.lines() * layout.length() * ceil_div(std::ssize(graph_.nodes()), 4);
  std::vector<i64> words = layout.words();
  const auto launch_with = [&](const Division& division, int phase, LaunchShape shape) {
    const fused::Schedule schedule{division, std::max<i64>(layout.row_runs(), 1), phase};
    std::memcpy(words.data(), &schedule, sizeof schedule);
    queue.launch_bytes(kernel, std::as_bytes(std::span(words)), shape);
  };
  if (plan.sweep == fused::Sweep::map) {
    return launch_with({.units = layout.runs()}, 0, shape_for_runs(queue, layout.runs(), work));
  }

  const bool along = plan.sweep == fused::Sweep::along;
  const i64 steps = along ? layout.runs() : layout.length();
  const Divider divider(device, along ? layout.lines() : layout.runs(), along,
                        layout.largest_group());
  Division division = divider.divide(std::max<i64>(steps, 1), false);
  division.steps = steps;
  // Only a whole line stays in cache between its passes, which repays a longer sum.
  constexpr i64 kEnoughUnits = 64;
  constexpr i64 kLongestWhole = 2048;
  if (is_serial(device) && division.units >= kEnoughUnits && steps <= kLongestWhole) {
    division.splits = 1;
    division.share = steps;
  }
  const i64 lane_bytes = (along ? 1 : plan.run) * i64{sizeof(i64)};
  if (division.splits == 1)
    return launch_with(division, 0, divider.shape_of(division, work, lane_bytes));

  // Each team merges all the parts of its lines, so they must be few beside its own steps.
  division.share = std::max(division.share, static_cast<i64>(std::sqrt(steps)) / 2);
  division.splits = division.earlier_splits = ceil_div(steps, division.share);
  const Buffer<u8> parts(queue,
                         graph_.reductions() * division.splits * division.units * lane_bytes);
  division.parts = parts.view();
  for (int phase = 0; phase <= graph_.reducing_passes(); ++phase) {
    const bool only_merges = phase == graph_.reducing_passes() && !graph_.stores_after_reductions();
    if (only_merges) division.splits = 1;
    launch_with(division, phase, divider.shape_of(division, only_merges ? 0 : work, lane_bytes));
  }
}

}  // namespace smalt::tensor
