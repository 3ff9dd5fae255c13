#include "backends/cuda/grid/grids.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <tuple>

#include "backends/cuda/runtime/gpu.hpp"
#include "backends/cuda/runtime/initializer.hpp"
#include "backends/cuda/runtime/memo.hpp"

namespace smalt::cuda {
namespace {

using nn::GridTask;
using Role = GridKernel::Role;
using Levels = std::span<const nn::GridLevel>;

constexpr int kStagedBlockSize = 1024;

// Absent if the derivatives differ in type.
std::optional<PlanesForm> form_of(const nn::Planes& planes, int order) {
  PlanesForm form{.present = 0};
  for (int s = 0; s < 1 << order; ++s) {
    if (!planes.has(s)) continue;
    if (form.present > 1 && planes.plane[s].dtype != form.derivatives) return std::nullopt;
    (s == 0 ? form.values : form.derivatives) = planes.plane[s].dtype;
    form.present |= 1 << s;
  }
  return form;
}

std::optional<GridForm> form_of(GridTask task, const nn::GridPass& pass, int order) {
  const auto input = form_of(pass.input, order);
  const auto output = form_of(pass.output, order);
  if (!input || !output) return std::nullopt;
  const bool varies = std::ranges::any_of(std::span(pass.table.plane).subspan(1),
                                          [](View<const float> plane) { return !plane.empty(); });
  return GridForm{order,
                  pass.dims,
                  pass.features,
                  pass.interpolation,
                  *input,
                  *output,
                  varies && task != GridTask::table_gradient};
}

std::string initializer_of(const PlanesForm& form) {
  return designated_initializer(
      "smalt::cuda::PlanesForm",
      {{"present", form.present}, {"values", form.values}, {"derivatives", form.derivatives}});
}

std::string initializer_of(const GridForm& form) {
  return designated_initializer(
      "smalt::cuda::GridForm",
      {{"order", form.order},
       {"dims", form.dims},
       {"features", form.features},
       {"interpolation", enumerator("smalt::nn::Interpolation", form.interpolation)},
       {"input", initializer_of(form.input)},
       {"output", initializer_of(form.output)},
       {"table_varies", form.table_varies}});
}

// A field that is added to any of the structs does not compile here until it is part of the key.
auto key_of(const PlanesForm& form) {
  const auto& [present, values, derivatives] = form;
  return std::tuple(present, values, derivatives);
}

auto key_of(const GridKernel& kernel) {
  const auto& [task, form, role, levels_together] = kernel;
  const auto& [order, dims, features, interpolation, input, output, table_varies] = form;
  return std::tuple(task, role, levels_together, order, dims, features, interpolation,
                    key_of(input), key_of(output), table_varies);
}

const Kernel& kernel_for(const GridKernel& wanted) {
  static auto& kernels = *new Memo<decltype(key_of(wanted)), const Kernel*>;
  return *kernels.get(key_of(wanted), [&] { return &shared_kernel(wanted.source()); });
}

bool has_tuned_kernels(GridTask task, const nn::GridPass& pass, Levels levels) {
  constexpr int kMaxUnrolledDims = 4;
  const bool aligned = reinterpret_cast<std::uintptr_t>(pass.table_gradient.data()) % 16 == 0;
  return pass.dims <= kMaxUnrolledDims && pass.interpolation != nn::Interpolation::nearest &&
         std::ranges::count(levels, nn::GridLevel::Mixing::random, &nn::GridLevel::mixing) == 0 &&
         (task != GridTask::table_gradient || (aligned && !pass.stochastic));
}

// The blocks that should share a multiprocessor, as measured. Zero leaves it to the compiler.
int blocks_per_multiprocessor(GridTask task, const GridForm& form) {
  if (form.order > 0) {
    const bool small =
        form.order == 1 && form.dims <= 3 && form.features <= 2 && !form.table_varies;
    return small && task != GridTask::input_gradient ? 4 : 0;
  }
  if (task == GridTask::forward) return 4;
  if (form.dims > 3) return 0;
  if (task == GridTask::table_gradient) return 4;
  return form.dims < 3 ? 6 : form.features > 2 ? 4 : 0;
}

// One task's launches. `levels` are all the grid's, and the pass may use only the first few. The
// choice of kernels rests on all of them, so that a change in that number compiles nothing.
class Launcher {
 public:
  Launcher(const Queue& queue, const GridForm& form, const nn::GridPass& pass, Levels levels)
      : queue_(queue),
        gpu_(Gpu::of(queue.device().info())),
        form_(form),
        pass_(pass),
        levels_(levels) {}

  void gather() const {
    // The finer levels keep the caches busy, so staging gains nothing unless it takes them all.
    if (form_.order == 0 && levels_to_stage() == std::ssize(levels_)) {
      return stage(GridTask::forward, {pass_}, pass_.work.slices);
    }
    const int together = levels_gathered_together();
    const i64 row_bytes =
        together == 0 ? form_.features * size_of(form_.output.values)
                      : output_planes() * (together * form_.features + 1) * i64{sizeof(float)};
    nn::GridPass pass = pass_;
    pass.work.block_rows = kGatheredRows;
    const i64 runs = ceil_div(pass.work.slices, std::max(together, 1));
    queue_.launch(kernel_for({GridTask::forward, form_, Role::all_levels, together}), pass,
                  {runs * pass.work.blocks(), kGridBlockSize, kGatheredRows * row_bytes});
  }

  // A large batch takes a few levels in each launch, so that they stay in the cache.
  void add_slopes() const {
    constexpr i64 kRowsWorthALaunch = 1 << 17;
    const int levels = pass_.work.slices;
    const bool splits = pass_.work.rows >= kRowsWorthALaunch &&
                        values_in(0, levels) > 2 * kCachedValues &&
                        values_in(levels - 1, levels) <= kCachedValues / 2;
    const Kernel& kernel = kernel_for({GridTask::input_gradient, form_});
    for (int first = 0; first < levels;) {
      int end = splits ? first + kLevelsSummed : levels;
      while (end < levels && values_in(first, end + kLevelsSummed) <= kCachedValues) {
        end += kLevelsSummed;
      }
      nn::GridPass part = pass_;
      part.work.slices = std::min(end, levels) - first;
      part.levels = pass_.levels.slice(first, part.work.slices);
      part.output = pass_.output.column_range(i64{first} * form_.features,
                                              i64{part.work.slices} * form_.features);
      queue_.launch(kernel, part,
                    {ceil_div(part.work.rows, form_.sets_of_lanes()), kGridBlockSize});
      first = end;
    }
  }

  void scatter() const {
    const int stageable = levels_to_stage();
    const int staged = std::min(stageable, pass_.work.slices);
    if (stageable == std::ssize(levels_)) return stage(GridTask::table_gradient, {pass_}, staged);
    // A larger table is taken level by level, so that it stays in cache. A smaller one's levels
    // run together, so that the few entries of the coarse ones are not all that is being updated.
    ScatterArguments arguments{pass_, pass_.table_gradient.size() > kCachedValues, staged};
    if (staged > 0) stage(GridTask::table_gradient, arguments, staged);
    arguments.pass.work.block_rows = form_.scattered_rows();
    const i64 staged_values = form_.order > 0 ? 0
                                              : form_.sets_of_lanes() * (kScatteredRun + 1) *
                                                    (form_.dims + form_.features);
    const Role role = staged > 0 ? Role::fine_levels : Role::all_levels;
    queue_.launch(
        kernel_for({GridTask::table_gradient, form_, role}), arguments,
        {arguments.pass.work.tasks(), kGridBlockSize, staged_values * i64{sizeof(float)}});
  }

 private:
  static constexpr i64 kCachedValues = 4 << 20;  // Of a table, that stay in the L2 cache.

  int output_planes() const { return std::popcount(static_cast<u32>(form_.output.present)); }

  i64 values_in(int first, int end) const {
    const nn::GridLevel& last = levels_[std::min(end, pass_.work.slices) - 1];
    return (last.first_entry + last.entries - levels_[first].first_entry) * form_.features;
  }

  // For a row-major result: enough to fill a sector of each row, if their tables leave each other
  // room in the cache and the blocks still fill the GPU a few times. Otherwise zero.
  int levels_gathered_together() const {
    constexpr i64 kLeastBlocksEach = 10;
    constexpr int kSectorBytes = 32;
    constexpr int kMostStagedColumns = 32;
    const int highest = std::bit_width(static_cast<u32>(form_.output.present)) - 1;
    const Matrix& output = pass_.output.plane[highest];
    if (output.column_stride != 1 || output.row_stride == 1) return 0;
    const int most = std::min<int>(
        levels_.size() <= 8 ? 8 : 4,
        std::bit_floor(static_cast<u32>(kMostStagedColumns / output_planes() / form_.features)));
    const int together =
        std::clamp<int>(kSectorBytes / (form_.features * size_of(output.dtype)), 1, most);
    const i64 blocks =
        ceil_div(pass_.work.rows, kGatheredRows) * ceil_div(std::ssize(levels_), together);
    if (blocks >= kLeastBlocksEach * gpu_.multiprocessors) return together;
    return form_.features > 2 ? 1 : 0;
  }

  // For each block of GridStaged, when it takes `staged` of so many levels. From Hopper on,
  // programmatic dependent launch runs the others at the same time, so they get their share of the
  // multiprocessors. Staging does each feature apart, so with many it needs more than its share.
  int staged_rows(int staged, int levels) const {
    const int sharing = gpu_.capability < 90 ? staged
                        : form_.features > 2 ? std::min(levels, 2 * staged)
                                             : levels;
    const int shares = std::max(gpu_.multiprocessors / (sharing * form_.features), 1);
    return round_up(ceil_div(pass_.work.rows, shares), 32);
  }

  // As many of the first levels as fit in shared memory, while each block makes at least twice as
  // many accesses as it stages entries. With many features, only those levels that are so small
  // that atomics in device memory would queue for them.
  int levels_to_stage() const {
    constexpr i64 kWorthABlock = 1 << 13;
    constexpr i64 kCrowdedEntries = 8192;
    const int levels = static_cast<int>(levels_.size());
    const i64 most = form_.features > 2 ? kCrowdedEntries : gpu_.shared_bytes / i64{sizeof(float)};
    int count = 0;
    i64 largest = 0;
    for (int taken = 1; taken <= levels; ++taken) {
      largest = std::max<i64>(largest, levels_[taken - 1].entries);
      if (largest > most) break;
      const i64 accesses = i64{staged_rows(taken, levels)} << form_.dims;
      if (accesses >= std::max(2 * largest, kWorthABlock)) count = taken;
    }
    return count;
  }

  void stage(GridTask task, ScatterArguments arguments, int count) const {
    nn::RowSlices& work = arguments.pass.work;
    work = {count, work.rows, staged_rows(count, work.slices)};
    i64 floats = std::ranges::max(levels_.first(count), {}, &nn::GridLevel::entries).entries;
    if (task == GridTask::table_gradient) floats = std::max<i64>(floats, kCopiedSums);
    queue_.launch(kernel_for({task, form_, Role::coarse_levels}), arguments,
                  {work.tasks() * form_.features, kStagedBlockSize, floats * i64{sizeof(float)}});
  }

  const Queue& queue_;
  Gpu gpu_;
  GridForm form_;
  const nn::GridPass& pass_;
  Levels levels_;
};

}  // namespace

KernelSource GridKernel::source() const {
  constexpr std::array kNames{"nn::GridForward<", "nn::GridInputGradient<", "nn::GridScatter<"};
  const std::string name = concat(kNames.at(static_cast<int>(task)), form.order, ", ", form.dims,
                                  ", ", form.features, ">");
  const bool scatter = task == GridTask::table_gradient;
  const std::string fixed = initializer_of(form);
  if (role == Role::coarse_levels) {
    return {.name = name,
            .variant = "shared memory",
            .type = concat("smalt::cuda::GridStaged<", fixed, ", ", scatter, ">"),
            .source = "#include \"backends/cuda/grid/staged.cuh\"\n",
            .group_size = kStagedBlockSize};
  }
  const std::string type =
      scatter ? concat("smalt::cuda::GridScatter<", fixed, ">")
      : task == GridTask::forward
          ? concat("smalt::cuda::GridGather<", fixed, ", ", levels_together, ">")
          : concat("smalt::cuda::GridSlopes<", fixed, ">");
  return {.name = name,
          .variant = scatter ? "vector atomics" : "paired lanes",
          .type = role == Role::fine_levels ? concat("smalt::cuda::Alongside<", type, ">") : type,
          .source =
              concat("#include \"backends/cuda/grid/", scatter ? "scatter" : "gather", ".cuh\"\n"),
          .group_size = kGridBlockSize,
          .groups_per_unit = blocks_per_multiprocessor(task, form)};
}

bool run_tuned_grid(const Queue& queue, GridTask task, const nn::GridPass& pass, int order,
                    Levels levels) {
  const std::optional<GridForm> form = form_of(task, pass, order);
  if (!form || !has_tuned_kernels(task, pass, levels)) return false;
  const Launcher launcher(queue, *form, pass, levels);
  if (task == GridTask::forward) launcher.gather();
  if (task == GridTask::input_gradient) launcher.add_slopes();
  if (task == GridTask::table_gradient) launcher.scatter();
  return true;
}

}  // namespace smalt::cuda
