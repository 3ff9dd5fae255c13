#include "backends/cuda/mlp_planner.hpp"

#include <algorithm>
#include <array>

namespace smalt::cuda {
namespace {

// Past these, the unrolled kernel takes too long to compile or cannot hold a layer.
constexpr int kMaxLayers = 20;
constexpr int kMaxWidth = 256;
constexpr int kBlockOverheadBytes = 2048;  // Ours and the driver's.

// What a thread may use, by the number of warpgroups on the multiprocessor.
constexpr int register_budget(int warpgroups) { return std::min(255, 512 / warpgroups / 8 * 8); }

// Calibrated against the assembler's reports.
int registers_needed(const MlpPlan& plan) {
  int working = 0;
  int sign_bits = 0;
  for (int layer = 0; layer <= plan.last(); ++layer) {
    working = std::max(working, plan.in(layer) / 4 + plan.out(layer) / 2);
    if (plan.propagates(layer)) {
      working = std::max(working, plan.out(layer) / 4 + plan.in(layer) / 2);
    }
    if (plan.slopes(layer) == Slopes::in_bits) sign_bits += ceil_div(plan.in(layer), 64);
  }
  const int raw_input = plan.in(0) / (plan.input.aligned && size_of(plan.input.dtype) == 2 ? 4 : 2);
  working = std::max(working, raw_input + plan.in(0) / 8);
  constexpr int kAddressing = 22;
  // A launch for one layer cannot be split further, and a few spills cost less than not fusing.
  const int comfort = plan.backward ? std::min(working / 2, 24) : 12;
  const int essential = plan.sum_registers() + working + kAddressing;
  return plan.end_summed == plan.first_summed + 1 && essential + comfort > 255
             ? essential
             : essential + sign_bits + comfort;
}

bool fits(const Gpu& gpu, const MlpPlan& plan, int blocks) {
  return registers_needed(plan) <= register_budget(plan.warpgroups * blocks) &&
         blocks * (plan.shared_bytes() + kBlockOverheadBytes) <=
             gpu.shared_bytes + kBlockOverheadBytes;
}

// Gives each launch as many layers as fit. Empty if one layer alone does not.
std::vector<MlpPlan> split_layers(const Gpu& gpu, const MlpPlan& request) {
  std::vector<MlpPlan> plans;
  for (int first = 0; first <= request.last(); first = plans.back().end_summed) {
    MlpPlan plan = request;
    plan.first_summed = first;
    if (first > 0) plan.input_gradient = {};
    plan.end_summed = plan.last() + 1;
    while (plan.end_summed > first && !fits(gpu, plan, 1)) --plan.end_summed;
    if (plan.end_summed == first) return {};
    plans.push_back(plan);
  }
  return plans;
}

std::ostream& operator<<(std::ostream& out, const MatrixFormat& format) {
  return out << '{' << format.columns << ", smalt::DType::" << format.dtype << ", "
             << format.unit_stride << ", " << format.aligned << ", " << format.dense << '}';
}

// Only numbers and enumerations reach the source.
KernelSource describe(const Gpu& gpu, const MlpPlan& plan, int blocks) {
  const nn::MlpShape& shape = plan.shape;
  const auto activation = [](nn::Activation kind) {
    return concat("smalt::nn::Activation(", static_cast<int>(kind), ")");
  };
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  std::ostringstream type;
  type << "smalt::cuda::FusedMlp<smalt::cuda::MlpPlan{{" << shape.inputs << ", " << shape.width
       << ", " << shape.hidden_layers << ", " << shape.outputs << ", "
       << activation(shape.activation) << ", " << activation(shape.output_activation) << ", "
       << shape.biases << ", smalt::DType::" << shape.precision << "}, " << plan.input << ", "
       << plan.maps_input << ", " << plan.output << ", " << plan.backward << ", smalt::nn::Loss("
       << static_cast<int>(plan.loss) << "), " << plan.input_gradient << ", " << plan.first_summed
       << ", " << plan.end_summed << ", " << plan.warpgroups << "}>";
  return {.name = !plan.backward
                      ? "nn::MlpForward"
                      : concat("nn::MlpBackward<", plan.first_summed, ", ", plan.end_summed, ">"),
          .variant = wgmma ? "wgmma" : "mma.sync",
          .type = type.str(),
          .source = concat(wgmma ? "" : "#define SMALT_MMA_SYNC\n",
                           "#include \"backends/cuda/kernels/mlp_fused.hpp\"\n"),
          .group_size = plan.warpgroups * 128,
          .groups_per_unit = blocks};
}

// More warpgroups hide more of each one's latency.
std::optional<MlpLaunch> most_parallel(const Gpu& gpu, MlpPlan plan) {
  const bool sums = plan.first_summed < plan.end_summed;
  const int most = gpu.capability == 80 || gpu.capability / 10 == 9 ? 8 : 6;
  for (int total = most; total >= 1; --total) {
    // Blocks write a partial sum each, so few are better; otherwise small ones start sooner.
    for (int blocks = sums ? 1 : std::max(total / 2, 1); blocks >= 1; --blocks) {
      plan.warpgroups = total / blocks;
      if (total % blocks == 0 && fits(gpu, plan, blocks)) {
        return MlpLaunch{plan, blocks, describe(gpu, plan, blocks)};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

MatrixFormat format_of(const Matrix& matrix) {
  if (matrix.data == nullptr) return {};
  const i64 size = size_of(matrix.dtype);
  const bool unit_stride = matrix.column_stride == 1;
  const bool starts_aligned = reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0;
  return {static_cast<int>(matrix.columns), matrix.dtype, unit_stride,
          unit_stride && starts_aligned && matrix.columns * size % 16 == 0 &&
              matrix.row_stride * size % 16 == 0,
          unit_stride && starts_aligned && matrix.row_stride == matrix.columns};
}

std::vector<MlpLaunch> plan_mlp(const Gpu& gpu, const MlpPlan& request, bool sum_gradients) {
  const nn::MlpShape& shape = request.shape;
  if (gpu.matrix_unit() == MatrixUnit::none || shape.precision == DType::float32 ||
      shape.layers() > kMaxLayers ||
      std::max({shape.inputs, shape.width, shape.outputs}) > kMaxWidth) {
    return {};
  }
  std::vector<MlpPlan> plans{request};
  if (sum_gradients) {
    // One warpgroup leaves the tensor cores idle half the time, so it must halve the launches.
    MlpPlan paired = request;
    paired.warpgroups = 2;
    plans = split_layers(gpu, paired);
    const std::vector<MlpPlan> alone = split_layers(gpu, request);
    if (plans.empty() || 2 * alone.size() <= plans.size()) plans = alone;
  }
  std::vector<MlpLaunch> launches;
  for (const MlpPlan& plan : plans) {
    const auto launch = most_parallel(gpu, plan);
    if (!launch) return {};
    launches.push_back(*launch);
  }
  return launches;
}

}  // namespace smalt::cuda
