// Launches the networks' tuned kernels.
#include "backends/cuda/mlp/networks.hpp"

#include <algorithm>
#include <tuple>

#include "backends/cuda/grid/grids.hpp"
#include "backends/cuda/mlp/jets/launcher.hpp"
#include "backends/cuda/mlp/planner.hpp"
#include "backends/cuda/mlp/wide/launcher.hpp"
#include "backends/cuda/runtime/initializer.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "nn/mlp/redo.hpp"
#include "runtime/jit/rehearsal.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::cuda {

KernelSource encode_source(const nn::ScalarFeatures& features, DType dtype, bool paired) {
  return {.name = "nn::Encode<nn::ScalarFeatures, 0>",
          .variant = "whole rows",
          .type = concat("smalt::cuda::EncodeRows<",
                         enumerator("smalt::nn::ScalarFeatures::Kind", features.kind), ", ",
                         features.count, ", smalt::DType::", dtype, ", ", paired, ">"),
          .source = "#include \"backends/cuda/grid/encode.cuh\"\n",
          .group_size = 128};
}

namespace {

// A field that is added to the struct does not compile here until it is part of the key.
auto key_of(const MatrixFormat& format) {
  const auto& [columns, dtype, unit_stride, aligned, dense] = format;
  return std::tuple(columns, dtype, unit_stride, aligned, dense);
}

// What can differ between the requests of one MLP.
auto key_of(const MlpPlan& request, bool sum_gradients) {
  return std::tuple(key_of(request.input), request.maps_input, key_of(request.output),
                    request.backward, request.loss, key_of(request.input_gradient), sum_gradients);
}

nn::JetPass as_jets(const nn::MlpPass& pass) {
  return {.input = {{pass.input}},
          .map = pass.map,
          .parameters = pass.parameters,
          .output = {{pass.target.data != nullptr ? pass.target : pass.output}},
          .loss = pass.loss,
          .input_gradient = {{pass.input_gradient}},
          .input_gradient_scale = pass.input_gradient_scale,
          .partials = pass.partials};
}

class CudaMlp final : public nn::FusedMlp {
 public:
  CudaMlp(Device device, const nn::MlpShape& shape)
      : device_(device), gpu_(Gpu::of(device.info())), shape_(shape), jets_(gpu_, shape) {}

  bool forward(nn::Workspace& workspace, const nn::MlpPass& pass) override {
    const Steps steps = steps_for(pass, false, false);
    if (!steps->empty()) run(workspace, *steps, pass, 0);
    return !steps->empty();
  }

  std::optional<nn::Partials> backward(nn::Workspace& workspace, nn::MlpPass pass,
                                       bool sum_gradients) override {
    const Steps steps = steps_for(pass, true, sum_gradients);
    if (steps->empty()) return std::nullopt;
    const int count = blocks(pass, 1, sum_gradients);
    if (sum_gradients) pass.partials = workspace.take<float>(count * shape_.partial_stride());
    run(workspace, *steps, pass, count);
    return nn::Partials{pass.partials, count};
  }

  bool reads_overflow() const override { return true; }

 private:
  struct Step {
    const Kernel* kernel;
    MlpPlan plan;
    int shared_bytes;
    bool reports_strays;
    bool redoes_strays;
  };
  using Steps = std::shared_ptr<const std::vector<Step>>;

  Steps steps_for(const nn::MlpPass& pass, bool backward, bool sum_gradients) {
    const MlpPlan request{.shape = shape_,
                          .input = format_of(pass.input),
                          .maps_input = !pass.map.is_identity(),
                          .output = format_of(backward ? pass.target : pass.output),
                          .backward = backward,
                          .loss = pass.loss,
                          .input_gradient = format_of(pass.input_gradient)};
    return steps_.get(key_of(request, sum_gradients), [&] {
      std::vector<Step> steps;
      for (const MlpLaunch& launch : plan_mlp(gpu_, request, sum_gradients)) {
        steps.push_back({&shared_kernel(launch.source), launch.plan, launch.plan.shared_bytes(),
                         launch.plan.reports_strays(), launch.plan.redoes_strays()});
      }
      std::vector<const Kernel*> kernels(steps.size());
      std::ranges::transform(steps, kernels.begin(), &Step::kernel);
      load_together(device_, kernels);
      return std::make_shared<const std::vector<Step>>(std::move(steps));
    });
  }

  // How many blocks to launch. A small batch gives each multiprocessor one tile before it gives any
  // a second; but a block that must write a partial sum gets at least two tiles.
  int blocks(const nn::MlpPass& pass, int per_multiprocessor, bool sums) const {
    const i64 tiles = ceil_div(pass.input.rows, MlpPlan::kRows);
    const i64 resident = i64{gpu_.multiprocessors} * per_multiprocessor;
    if (sums) return static_cast<int>(std::min(resident, ceil_div(tiles, 2)));
    // Where weights are quick to load, further waves of blocks even out the multiprocessors.
    constexpr i64 kFewWeights = 1 << 14;
    constexpr i64 kTilesWorthABlock = 8;
    const i64 waves =
        std::min(kFewWeights / shape_.parameter_count(), tiles / (resident * kTilesWorthABlock));
    return static_cast<int>(std::min(resident * std::max<i64>(waves, 1), tiles));
  }

  i64 blocks(const nn::MlpPass& pass, const Step& step) const {
    const int per_multiprocessor = step.kernel->source().groups_per_unit;
    return i64{blocks(pass, per_multiprocessor, !pass.partials.empty())} * step.plan.parts();
  }

  // Stray rows are done again without the host waiting. The kernel over jets is much the fastest at
  // that, but costs every pass a launch. A long pass hides it, and a split one needs one anyway.
  void run(nn::Workspace& workspace, const std::vector<Step>& steps, const nn::MlpPass& pass,
           int partials) {
    constexpr i64 kWorkThatHidesALaunch = i64{1} << 32;
    const i64 gemms = pass.target.data != nullptr ? 3 : 1;
    const bool by_jets =
        shape_.precision == DType::float16 &&
        (gemms * pass.input.rows * shape_.parameter_count() >= kWorkThatHidesALaunch ||
         std::ranges::any_of(steps, &Step::reports_strays)) &&
        jets_.serves({}, pass.loss);
    i64 reports = 0;
    for (const Step& step : steps) {
      if (step.reports_strays || (by_jets && step.redoes_strays)) reports += blocks(pass, step);
    }
    const View<u32> strayed = reports > 0 ? workspace.take<u32>(reports) : View<u32>{};
    launch(workspace, steps, pass, strayed);
    if (by_jets) {
      jets_.redo(workspace, {.pass = as_jets(pass), .strayed = strayed, .overflow = pass.overflow},
                 pass.target.data != nullptr, pass.partials.empty() ? 0 : partials);
    } else if (reports > 0) {
      nn::redo_strays(workspace, {shape_, pass, strayed}, partials);
    }
  }

  void launch(nn::Workspace& workspace, const std::vector<Step>& steps, const nn::MlpPass& pass,
              View<u32> strayed) const {
    const i64 tiles = ceil_div(pass.input.rows, MlpPlan::kRows);
    const auto take_tiles = [&](int columns) {
      return workspace.take<u8>(tiles * MlpPlan::tile_bytes(columns)).data();
    };
    const auto relay = [&](int columns) {
      return Relay{take_tiles(columns), workspace.take<RelayedScales>(tiles).data()};
    };
    std::map<int, Relay> activations;  // By the layer that they enter.
    MlpArguments arguments{.pass = pass, .strayed = strayed.data()};
    Relay spare;
    for (const Step& step : steps) {
      const MlpPlan& plan = step.plan;
      if (plan.bottom > 0) arguments.activations = activations.at(plan.bottom);
      if (!plan.backward && plan.top < plan.last()) {
        // Inference needs no activations twice, so there each tile replaces the last.
        const bool in_place = plan.bottom > 0 && !steps.back().plan.backward &&
                              plan.in(plan.bottom) == plan.out(plan.top);
        arguments.sent = in_place ? arguments.activations : relay(plan.out(plan.top));
        if (plan.sends_signs) arguments.sent.signs = take_tiles(MlpPlan::kSignColumns);
        activations[plan.top + 1] = arguments.sent;
      } else if (plan.sent >= 0) {
        if (spare.tiles == nullptr)
          spare = relay(round_up(std::max(shape_.width, shape_.outputs), nn::MlpShape::kPadding));
        arguments.sent = spare;
      }
      const LaunchShape shape{blocks(pass, step), step.kernel->source().group_size,
                              step.shared_bytes};
      workspace.queue().launch(*step.kernel, arguments, shape);
      if (step.reports_strays) arguments.strayed += shape.groups;
      if (plan.sent >= 0) std::swap(spare, arguments.received);
    }
  }

  Device device_;
  Gpu gpu_;
  nn::MlpShape shape_;
  JetLauncher jets_;
  Memo<decltype(key_of(MlpPlan{}, false)), Steps>
      steps_;  // By layouts and types, never by the rows.
};

class CudaNetworks final : public nn::TunedNetworks {
 public:
  std::unique_ptr<nn::FusedMlp> plan_mlp(Device device, const nn::MlpShape& given) override {
    const Gpu gpu = Gpu::of(device.info());
    nn::MlpShape shape = given;
    if (shape.hidden_layers == 0) shape.width = nn::MlpShape::kPadding;  // No layer has that width.
    if (gpu.matrix_unit() == MatrixUnit::none || !has_resident_kernel(shape)) return nullptr;
    return std::make_unique<CudaMlp>(device, shape);
  }

  std::unique_ptr<nn::FusedJets> plan_jets(Device device, const nn::MlpShape& shape) override {
    return std::make_unique<JetLauncher>(Gpu::of(device.info()), shape);
  }

  std::unique_ptr<nn::StreamedMlp> plan_streamed(Device device,
                                                 const nn::MlpShape& shape) override {
    const Gpu gpu = Gpu::of(device.info());
    if (gpu.matrix_unit() == MatrixUnit::none) return nullptr;
    return std::make_unique<WideMlp>(gpu, shape, device.info().memory_bytes);
  }

  bool run_grid(nn::Workspace& workspace, nn::GridTask task, const nn::GridPass& pass, int order,
                std::span<const nn::GridLevel> levels) override {
    return run_tuned_grid(workspace.queue(), task, pass, order, levels);
  }

  bool encodes_rows(const nn::ScalarFeatures& features) const override {
    constexpr int kMostFeatures = 64;  // Then a block's fit in any GPU's shared memory.
    return features.width() > 1 && features.width() <= kMostFeatures;
  }

  void encode_rows(nn::Workspace& workspace,
                   const nn::Encode<nn::ScalarFeatures, 0>& task) override {
    const nn::ScalarFeatures& features = task.features;
    const Matrix& output = task.output.plane[0];
    const bool paired = size_of(output.dtype) == 2 &&
                        (features.width() | output.row_stride) % 2 == 0 &&
                        reinterpret_cast<std::uintptr_t>(output.data) % 4 == 0;
    const Kernel* kernel = encodings_.get(
        {features.kind, features.count, output.dtype, paired},
        [&] { return &shared_kernel(encode_source(features, output.dtype, paired)); });
    const int threads = kernel->source().group_size;
    const i64 bytes_each = features.width() * size_of(output.dtype) + 16;
    workspace.queue().launch(
        *kernel, task,
        {ceil_div(i64{task.work.rows} * task.work.slices, threads), threads, threads * bytes_each});
  }

 private:
  Memo<std::tuple<nn::ScalarFeatures::Kind, int, DType, bool>, const Kernel*> encodings_;
};

const backend::RegisterExtension<nn::TunedNetworks, CudaNetworks> kRegistration;

}  // namespace
}  // namespace smalt::cuda
