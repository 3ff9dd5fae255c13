// Launches the networks' tuned kernels.
#include "backends/cuda/networks.hpp"

#include <tuple>

#include "backends/cuda/memo.hpp"
#include "backends/cuda/mlp_planner.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/threads.hpp"

namespace smalt::cuda {

KernelSource grid_source(nn::GridTask task, int order, int dims, int features,
                         bool level_by_level) {
  const std::string sizes = concat("<", order, ", ", dims, ", ", features);
  if (task == nn::GridTask::table_gradient) {
    return {.name = "nn::GridScatter" + sizes + ">",
            .variant = "vector atomics",
            .type = concat("smalt::cuda::GridScatter", sizes, ", ", level_by_level, ">"),
            .source = "#include \"backends/cuda/kernels/grid.hpp\"\n",
            .group_size = kNetworkBlockSize};
  }
  if (task == nn::GridTask::forward && order == 0) {
    return {.name = "nn::GridForward" + sizes + ">",
            .variant = "paired lanes",
            .type = concat("smalt::cuda::GridGather<", dims, ", ", features, ">"),
            .source = "#include \"backends/cuda/kernels/grid.hpp\"\n",
            .group_size = kNetworkBlockSize,
            .groups_per_unit = 4};
  }
  const std::string name =
      (task == nn::GridTask::forward ? "nn::GridForward" : "nn::GridInputGradient") + sizes + ">";
  return {.name = name,
          .variant = "specialised",
          .type = "smalt::" + name,
          .source = "#include \"kernels/nn/grid.hpp\"\n"};
}

KernelSource matmul_source(bool left_along_sum, bool right_along_sum) {
  return {.name = "nn::MatMul",
          .variant = "tf32",
          .type = concat("smalt::cuda::TensorMatMul<", left_along_sum, ", ", right_along_sum, ">"),
          .source = "#include \"backends/cuda/kernels/matmul.hpp\"\n",
          .group_size = kNetworkBlockSize,
          .groups_per_unit = 2};
}

namespace {

int key_of(const MatrixFormat& format) {
  return format.columns << 8 | static_cast<int>(format.dtype) << 3 | int{format.unit_stride} << 2 |
         int{format.aligned} << 1 | int{format.dense};
}

class CudaMlp final : public nn::FusedMlp {
 public:
  CudaMlp(Device device, const nn::MlpShape& shape)
      : device_(device), gpu_(Gpu::of(device.info())), shape_(shape) {}

  bool forward(nn::Workspace& workspace, const nn::MlpPass& pass) override {
    const std::vector<Step>& steps = steps_for(pass, false, false);
    for (const Step& step : steps) launch(workspace, step, pass, blocks(step, pass));
    return !steps.empty();
  }

  std::optional<nn::Partials> backward(nn::Workspace& workspace, nn::MlpPass pass,
                                       bool sum_gradients) override {
    const std::vector<Step>& steps = steps_for(pass, true, sum_gradients);
    if (steps.empty()) return std::nullopt;
    const int count = blocks(steps.front(), pass);
    if (sum_gradients) pass.partials = workspace.take<float>(count * shape_.partial_stride());
    for (const Step& step : steps) launch(workspace, step, pass, count);
    return nn::Partials{pass.partials, count};
  }

 private:
  struct Step {
    const Kernel* kernel;
    int shared_bytes;
  };

  const std::vector<Step>& steps_for(const nn::MlpPass& pass, bool backward, bool sum_gradients) {
    const MlpPlan request{shape_,
                          format_of(pass.input),
                          !pass.map.is_identity(),
                          format_of(backward ? pass.target : pass.output),
                          backward,
                          pass.loss,
                          format_of(pass.input_gradient)};
    const int mode = static_cast<int>(pass.loss) << 3 | int{request.maps_input} << 2 |
                     int{backward} << 1 | int{sum_gradients};
    return steps_.get(
        {mode, key_of(request.input), key_of(request.output), key_of(request.input_gradient)}, [&] {
          std::vector<Step> steps;
          for (const MlpLaunch& launch : plan_mlp(gpu_, request, sum_gradients)) {
            steps.push_back({&shared_kernel(launch.source), launch.plan.shared_bytes()});
          }
          backend::parallel_for(std::ssize(steps), [&](i64 i) { steps[i].kernel->load(device_); });
          return steps;
        });
  }

  // A small batch gives each multiprocessor one tile before it gives any a second.
  int blocks(const Step& step, const nn::MlpPass& pass) const {
    const i64 resident = i64{gpu_.multiprocessors} * step.kernel->source().groups_per_unit;
    return static_cast<int>(std::min(resident, ceil_div(pass.input.rows, MlpPlan::kRows)));
  }

  static void launch(nn::Workspace& workspace, const Step& step, const nn::MlpPass& pass,
                     int blocks) {
    workspace.queue().launch(*step.kernel, pass,
                             {blocks, step.kernel->source().group_size, step.shared_bytes});
  }

  Device device_;
  Gpu gpu_;
  nn::MlpShape shape_;
  Memo<std::array<int, 4>, std::vector<Step>> steps_;
};

class CudaNetworks final : public nn::TunedNetworks {
 public:
  std::unique_ptr<nn::FusedMlp> plan_mlp(Device device, const nn::MlpShape& shape) override {
    return std::make_unique<CudaMlp>(device, shape);
  }

  bool multiply(nn::Workspace& workspace, const nn::Product& product, DType precision) override {
    constexpr i64 kTile = 128;
    constexpr i64 kSharedBytes = 4 * kTile * 20 * sizeof(float);
    if (precision == DType::float32 || Gpu::of(workspace.device()).capability < 80) return false;
    const bool left = product.left.column_stride == 1;
    const bool right = product.right.row_stride == 1;
    const Kernel* kernel =
        products_.get({left, right}, [&] { return &shared_kernel(matmul_source(left, right)); });
    const i64 tiles =
        ceil_div(product.result.rows, kTile) * ceil_div(product.result.columns, kTile);
    workspace.queue().launch(*kernel, product,
                             {tiles * product.splits, kNetworkBlockSize, kSharedBytes});
    return true;
  }

  bool run_grid(nn::Workspace& workspace, nn::GridTask task, const nn::GridPass& pass,
                int order) override {
    constexpr int kMaxUnrolledDims = 4;
    constexpr int kRowsPerLane = 8;
    // A larger table is taken level by level, so that it stays in cache. A smaller one's levels
    // run together, so that the few entries of the coarse ones are not all that is being updated.
    constexpr i64 kCachedTableSize = 4 << 20;
    const bool scatter = task == nn::GridTask::table_gradient;
    if (pass.dims > kMaxUnrolledDims || pass.interpolation == nn::Interpolation::nearest ||
        (scatter && (pass.stochastic ||
                     reinterpret_cast<std::uintptr_t>(pass.table_gradient.data()) % 16 != 0))) {
      return false;
    }
    const bool large = pass.table_gradient.size() > kCachedTableSize;
    const Kernel* kernel = grids_.get({task, order, pass.dims, pass.features, large}, [&] {
      return &shared_kernel(grid_source(task, order, pass.dims, pass.features, large));
    });
    nn::GridPass arguments = pass;
    arguments.work.block_rows = kNetworkBlockSize / 2 * (scatter ? kRowsPerLane : kRowsPerLane / 2);
    const i64 blocks = task == nn::GridTask::input_gradient
                           ? ceil_div(pass.work.rows, kNetworkBlockSize)
                           : arguments.work.tasks();
    workspace.queue().launch(*kernel, arguments, {blocks, kNetworkBlockSize});
    return true;
  }

 private:
  Memo<std::pair<bool, bool>, const Kernel*> products_;
  Memo<std::tuple<nn::GridTask, int, int, int, bool>, const Kernel*> grids_;
};

const backend::RegisterExtension<nn::TunedNetworks, CudaNetworks> kRegistration;

}  // namespace
}  // namespace smalt::cuda
