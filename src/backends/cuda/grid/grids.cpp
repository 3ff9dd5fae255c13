#include "backends/cuda/grid/grids.hpp"

#include <algorithm>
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

std::string initializer_of(const GridForm& form) {
  return designated_initializer(
      "smalt::cuda::GridForm",
      {{"order", form.order},
       {"dims", form.dims},
       {"features", form.features},
       {"interpolation", enumerator("smalt::nn::Interpolation", form.interpolation)},
       {"input", form.input},
       {"output", form.output}});
}

// A field that is added to either struct does not compile here until it is part of the key.
auto key_of(const GridKernel& kernel) {
  const auto& [task, form, role, level_by_level] = kernel;
  const auto& [order, dims, features, interpolation, input, output] = form;
  return std::tuple(task, role, level_by_level, order, dims, features, interpolation, input,
                    output);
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
int run_coarse_levels(const Queue& queue, GridTask task, nn::GridPass pass, Levels levels) {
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
  queue.launch(kernel_for({task, GridForm::of(pass, 0), Role::coarse_levels}), pass,
               {pass.work.tasks() * pass.features, kStagedBlockSize, staged * i64{sizeof(float)}});
  return count;
}

}  // namespace

KernelSource GridKernel::source() const {
  constexpr std::array kNames{"nn::GridForward<", "nn::GridInputGradient<", "nn::GridScatter<"};
  const std::string name = concat(kNames.at(static_cast<int>(task)), form.order, ", ", form.dims,
                                  ", ", form.features, ">");
  const bool scatter = task == GridTask::table_gradient;
  if (task == GridTask::forward && form.order > 0) {
    return {.name = name,
            .variant = "specialised",
            .type = "smalt::" + name,
            .source = "#include \"kernels/nn/grid.hpp\"\n"};
  }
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
              : concat("smalt::cuda::", task == GridTask::forward ? "GridGather<" : "GridSlopes<",
                       fixed, ">");
  return {.name = name,
          .variant = scatter ? "vector atomics" : "paired lanes",
          .type = role == Role::fine_levels ? concat("smalt::cuda::Alongside<", type, ">") : type,
          .source = "#include \"backends/cuda/grid/grid.cuh\"\n",
          .group_size = kNetworkBlockSize,
          .groups_per_unit = task == GridTask::forward ? 4 : 0};
}

bool run_tuned_grid(const Queue& queue, GridTask task, nn::GridPass pass, int order,
                    Levels levels) {
  // A larger table is taken level by level, so that it stays in cache. A smaller one's levels
  // run together, so that the few entries of the coarse ones are not all that is being updated.
  constexpr i64 kCachedTableSize = 4 << 20;
  if (!has_tuned_kernels(task, pass, levels)) return false;
  const bool by_row = task == GridTask::input_gradient;
  const int done = order == 0 && !by_row ? run_coarse_levels(queue, task, pass, levels) : 0;
  pass.work.slices -= done;
  if (pass.work.slices == 0) return true;
  if (done > 0) {
    pass.levels = pass.levels.slice(done, pass.work.slices);
    pass.output =
        pass.output.column_range(i64{done} * pass.features, i64{pass.work.slices} * pass.features);
  }
  static_assert(kGatheredRows == kNetworkBlockSize);
  constexpr int kScatteredRows = 1024;
  const bool forward = task == GridTask::forward;
  pass.work.block_rows = forward ? kGatheredRows : kScatteredRows;
  const i64 result_bytes = pass.features * size_of(pass.output.plane[0].dtype);
  queue.launch(
      kernel_for({task, GridForm::of(pass, order), done > 0 ? Role::fine_levels : Role::all_levels,
                  pass.table_gradient.size() > kCachedTableSize}),
      pass,
      {by_row ? ceil_div(pass.work.rows, kNetworkBlockSize / 2) : pass.work.tasks(),
       kNetworkBlockSize, forward ? kGatheredRows * result_bytes : 0});
  return true;
}

}  // namespace smalt::cuda
