#include "backends/cuda/grid/grids.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <tuple>

#include "backends/cuda/mlp/networks.hpp"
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
  const auto& [task, form, role, level_by_level, levels_together] = kernel;
  const auto& [order, dims, features, interpolation, input, output, table_varies] = form;
  return std::tuple(task, role, level_by_level, levels_together, order, dims, features,
                    interpolation, key_of(input), key_of(output), table_varies);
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

// Launches the first levels with their tables staged in shared memory, and returns how many. It
// takes as many as it can while each block makes at least twice as many accesses as it stages
// entries.
int run_coarse_levels(const Queue& queue, GridTask task, const GridForm& form, nn::GridPass pass,
                      Levels levels) {
  constexpr i64 kWorthABlock = 1 << 13;
  const Gpu gpu = Gpu::of(queue.device().info());
  const auto rows_for = [&](int count) {
    // From Hopper on, programmatic dependent launch runs the finer levels at the same time, so they
    // get their share of the multiprocessors.
    const i64 sharing = gpu.capability >= 90 ? std::ssize(levels) : count;
    const int shares = std::max<int>(gpu.multiprocessors / (sharing * pass.features), 1);
    return round_up(ceil_div(pass.work.rows, shares), 32);
  };
  int count = 0;
  i64 staged = 0;
  i64 largest = 0;
  for (int taken = 1; taken <= std::ssize(levels); ++taken) {
    largest = std::max<i64>(largest, levels[taken - 1].entries);
    if (largest * i64{sizeof(float)} > gpu.shared_bytes) break;
    if (i64{rows_for(taken)} << pass.dims < std::max(2 * largest, kWorthABlock)) continue;
    count = taken;
    staged = largest;
  }
  // The finer levels keep the caches busy, so a gather gains nothing unless it can stage them all.
  if (count == 0 || (task == GridTask::forward && count < std::ssize(levels))) return 0;
  pass.work = {count, pass.work.rows, rows_for(count)};
  queue.launch(kernel_for({task, form, Role::coarse_levels}), pass,
               {pass.work.tasks() * pass.features, kStagedBlockSize, staged * i64{sizeof(float)}});
  return count;
}

// For a row-major result: enough levels to fill a sector of each row. Otherwise zero.
int levels_gathered_together(const GridForm& form, const nn::GridPass& pass) {
  const int highest = std::bit_width(static_cast<u32>(form.output.present)) - 1;
  const Matrix& output = pass.output.plane[highest];
  if (output.column_stride != 1 || output.row_stride == 1) return 0;
  const int planes = std::popcount(static_cast<u32>(form.output.present));
  const int most = std::min<int>(std::bit_floor(static_cast<u32>(32 / planes / form.features)), 4);
  return std::clamp<int>(32 / (form.features * size_of(output.dtype)), 1, most);
}

void run_gather(const Queue& queue, GridKernel kernel, nn::GridPass pass) {
  static_assert(kGatheredRows == kNetworkBlockSize);
  const GridForm& form = kernel.form;
  const int together = kernel.levels_together = levels_gathered_together(form, pass);
  pass.work.block_rows = kGatheredRows;
  const i64 row_bytes = together == 0 ? form.features * size_of(form.output.values)
                                      : std::popcount(static_cast<u32>(form.output.present)) *
                                            (together * form.features + 1) * i64{sizeof(float)};
  const i64 runs = ceil_div(pass.work.slices, std::max(together, 1));
  queue.launch(kernel_for(kernel), pass,
               {runs * pass.work.blocks(), kNetworkBlockSize, kGatheredRows * row_bytes});
}

void run_scatter(const Queue& queue, GridKernel kernel, nn::GridPass pass) {
  // A larger table is taken level by level, so that it stays in cache. A smaller one's levels
  // run together, so that the few entries of the coarse ones are not all that is being updated.
  constexpr i64 kCachedTableSize = 4 << 20;
  kernel.level_by_level = pass.table_gradient.size() > kCachedTableSize;
  pass.work.block_rows = kNetworkBlockSize / kernel.form.lanes() * kScatteredRun;
  queue.launch(kernel_for(kernel), pass, {pass.work.tasks(), kNetworkBlockSize});
}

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
      scatter ? concat("smalt::cuda::GridScatter<", fixed, ", ", level_by_level, ">")
      : task == GridTask::forward
          ? concat("smalt::cuda::GridGather<", fixed, ", ", levels_together, ">")
          : concat("smalt::cuda::GridSlopes<", fixed, ">");
  return {.name = name,
          .variant = scatter ? "vector atomics" : "paired lanes",
          .type = role == Role::fine_levels ? concat("smalt::cuda::Alongside<", type, ">") : type,
          .source =
              concat("#include \"backends/cuda/grid/", scatter ? "scatter" : "gather", ".cuh\"\n"),
          .group_size = kNetworkBlockSize,
          .groups_per_unit = task == GridTask::forward && form.order == 0 ? 4 : 0};
}

bool run_tuned_grid(const Queue& queue, GridTask task, nn::GridPass pass, int order,
                    Levels levels) {
  const std::optional<GridForm> form = form_of(task, pass, order);
  if (!form || !has_tuned_kernels(task, pass, levels)) return false;
  const bool stages = task == GridTask::table_gradient || (task == GridTask::forward && order == 0);
  const int done = stages ? run_coarse_levels(queue, task, *form, pass, levels) : 0;
  pass.work.slices -= done;
  if (pass.work.slices == 0) return true;
  if (done > 0) {
    pass.levels = pass.levels.slice(done, pass.work.slices);
    pass.output =
        pass.output.column_range(i64{done} * pass.features, i64{pass.work.slices} * pass.features);
  }
  const GridKernel kernel{task, *form, done > 0 ? Role::fine_levels : Role::all_levels};
  if (task == GridTask::forward) {
    run_gather(queue, kernel, pass);
  } else if (task == GridTask::table_gradient) {
    run_scatter(queue, kernel, pass);
  } else {
    queue.launch(kernel_for(kernel), pass,
                 {ceil_div(pass.work.rows, kNetworkBlockSize / form->lanes()), kNetworkBlockSize});
  }
  return true;
}

}  // namespace smalt::cuda
