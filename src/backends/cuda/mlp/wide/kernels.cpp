#include "backends/cuda/mlp/wide/kernels.hpp"

#include <algorithm>

#include "backends/cuda/runtime/initializer.hpp"

namespace smalt::cuda {
namespace {

constexpr int kFewestStages = 3;
constexpr int kMostStages = 6;
constexpr int kBarrierBytes = 16;  // For each stage.

std::string initializer_of(const ChainRun& run) {
  return designated_initializer(
      "smalt::cuda::ChainRun", {{"held", run.held},
                                {"columns", run.columns},
                                {"epilogue", enumerator("smalt::cuda::Epilogue", run.epilogue)},
                                {"activation", enumerator("smalt::nn::Activation", run.activation)},
                                {"biases", run.biases},
                                {"stored", run.stored}});
}

}  // namespace

int widest_run(std::span<const ChainRun> runs) {
  return std::ranges::max(runs, {}, &ChainRun::columns).columns;
}

// The accumulator of 256 columns takes half of a thread's registers.
WideKernels::WideKernels(const Gpu& gpu, DType precision)
    : gpu_(gpu), precision_(precision), widest_(stages(256) >= kFewestStages ? 256 : 128) {}

ColumnTiles WideKernels::tiles(int units, int multiple) const {
  const int count = ceil_div(units, widest_);
  return {count, count == 0 ? 0 : round_up(ceil_div(units, count), multiple)};
}

int WideKernels::stages(int columns) const {
  const i64 room = gpu_.shared_bytes / (wide_stage_bytes(columns) + kBarrierBytes);
  return static_cast<int>(std::min<i64>(room, kMostStages));
}

i64 WideKernels::shared_bytes(int columns) const {
  return i64{stages(columns)} * (wide_stage_bytes(columns) + kBarrierBytes);
}

KernelSource WideKernels::source(std::string name, std::string_view type,
                                 std::string_view arguments, std::string_view header) const {
  const bool wgmma = gpu_.matrix_unit() == MatrixUnit::wgmma;
  return {.name = std::move(name),
          .variant = wgmma ? "wgmma" : "mma.sync",
          .type = concat("smalt::cuda::", type, "<smalt::DType::", precision_, arguments, ">"),
          .source = concat(wgmma ? "" : "#define SMALT_MMA_SYNC\n",
                           "#include \"backends/cuda/mlp/wide/", header, "\"\n"),
          .group_size = kWideThreads,
          .groups_per_unit = 1};
}

KernelSource WideKernels::chain(std::span<const ChainRun> runs) const {
  const int widest = widest_run(runs);
  std::string arguments = concat(", ", stages(widest), ", ", widest);
  for (const ChainRun& run : runs) arguments += ", " + initializer_of(run);
  return source("nn::WideChain", "Chain", arguments, "chain.cuh");
}

KernelSource WideKernels::gradient(int columns) const {
  return source("nn::WideGradient", "WideGradient", concat(", ", stages(columns), ", ", columns),
                "gradient.cuh");
}

KernelSource WideKernels::pack(std::string_view what) const {
  KernelSource kernel = source(concat("nn::Pack", what), concat("PackWide", what), "", "pack.cuh");
  kernel.variant = "tiled";
  kernel.groups_per_unit = 4;
  return kernel;
}

}  // namespace smalt::cuda
