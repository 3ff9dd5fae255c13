#include "backends/cuda/mlp/wide/kernels.hpp"

#include <algorithm>

#include "backends/cuda/runtime/initializer.hpp"

namespace smalt::cuda {
namespace {

constexpr int kFewestStages = 3;
constexpr int kMostStages = 8;
constexpr int kBarrierBytes = 16;  // For each stage.

std::string initializer_of(const ChainRun& run) {
  return designated_initializer(
      "smalt::cuda::ChainRun", {{"held", run.held},
                                {"columns", run.columns},
                                {"epilogue", enumerator("smalt::cuda::Epilogue", run.epilogue)},
                                {"activation", enumerator("smalt::nn::Activation", run.activation)},
                                {"biases", run.biases},
                                {"derivatives", run.derivatives},
                                {"stored", run.stored}});
}

}  // namespace

int widest_run(std::span<const ChainRun> runs) {
  return std::ranges::max(runs, {}, &ChainRun::columns).columns;
}

// An accumulator of 256 columns takes half of a thread's registers, and float32 needs two.
WideKernels::WideKernels(const Gpu& gpu, DType precision)
    : gpu_(gpu),
      precision_(precision),
      widest_(precision == DType::float32 ? 128 : 256),
      depth_(widest_ / 4) {
  if (chain_ring(widest_).stages >= kFewestStages) return;
  widest_ /= 2;
  if (precision == DType::float32) depth_ /= 2;
}

ColumnTiles WideKernels::tiles(int units, int multiple) const {
  const int count = ceil_div(units, widest_);
  return {count, count == 0 ? 0 : round_up(ceil_div(units, count), multiple)};
}

StageRing WideKernels::ring(int stage_bytes) const {
  const i64 stages = std::min<i64>(gpu_.shared_bytes / (stage_bytes + kBarrierBytes), kMostStages);
  return {static_cast<int>(stages), stages * (stage_bytes + kBarrierBytes)};
}

StageRing WideKernels::chain_ring(int columns) const {
  return ring((kWideRows + columns) * depth_ * operand_bytes(precision_));
}

StageRing WideKernels::gradient_ring(int columns) const {
  return ring(gradient_stage_bytes(precision_, columns));
}

KernelSource WideKernels::source(std::string name, std::string_view type,
                                 std::string_view arguments, std::string_view header) const {
  const bool wgmma = gpu_.matrix_unit() == MatrixUnit::wgmma;
  return {.name = std::move(name),
          .variant =
              concat(wgmma ? "wgmma" : "mma.sync", precision_ == DType::float32 ? ", 3 limbs" : ""),
          .type = concat("smalt::cuda::", type, "<smalt::DType::", precision_, arguments, ">"),
          .source = concat(wgmma ? "" : "#define SMALT_MMA_SYNC\n",
                           "#include \"backends/cuda/mlp/wide/", header, "\"\n"),
          .group_size = kWideThreads,
          .groups_per_unit = 1};
}

KernelSource WideKernels::chain(std::span<const ChainRun> runs) const {
  const int widest = widest_run(runs);
  std::string arguments = concat(", ", chain_ring(widest).stages, ", ", depth_, ", ", widest);
  for (const ChainRun& run : runs) arguments += ", " + initializer_of(run);
  return source("nn::WideChain", "Chain", arguments, "chain.cuh");
}

KernelSource WideKernels::gradient(int columns) const {
  return source("nn::WideGradient", "WideGradient",
                concat(", ", gradient_ring(columns).stages, ", ", columns), "gradient.cuh");
}

KernelSource WideKernels::pack(std::string_view what) const {
  KernelSource kernel = source(concat("nn::Pack", what), concat("PackWide", what), "", "pack.cuh");
  kernel.variant = "tiled";
  kernel.groups_per_unit = 4;
  return kernel;
}

}  // namespace smalt::cuda
