// Plans and launches the fused MLPs.
#include "backends/sycl/linalg/matrix_unit.hpp"
#include "backends/sycl/mlp/fused.hpp"
#include "backends/sycl/mlp/jets.hpp"
#include "nn/mlp/redo.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::intel {
namespace {

constexpr i64 kMostFloats = 32 << 20;  // Of all the groups' own sums and values.

class TiledMlp final : public nn::FusedMlp {
 public:
  TiledMlp(MatrixUnit unit, const nn::MlpShape& shape, const MlpArguments& plan)
      : unit_(unit), shape_(shape), plan_(plan) {}

  bool forward(nn::Workspace& workspace, const nn::MlpPass& pass) override {
    constexpr int kGroupsPerCore = 8;
    const MlpArguments arguments = prepare(workspace, pass, false);
    launch(workspace, unit_.kernel<MlpForward>(), arguments,
           std::min<i64>(blocks(pass), workspace.device().compute_units * kGroupsPerCore));
    return true;
  }

  // As many groups as run at once, since each has sums and a block's values to keep in cache.
  std::optional<nn::Partials> backward(nn::Workspace& workspace, nn::MlpPass pass,
                                       bool sum_gradients) override {
    constexpr int kGroupsPerCore = 2;
    const i64 kept = i64{shape_.layers()} * plan_.block_size();
    const i64 groups =
        std::min({blocks(pass), i64{workspace.device().compute_units} * kGroupsPerCore,
                  ceil_div(kMostFloats, shape_.partial_stride() + kept)});
    if (sum_gradients) pass.partials = workspace.take<float>(groups * shape_.partial_stride());
    MlpArguments arguments = prepare(workspace, pass, true);
    if (sum_gradients) {
      arguments.inputs = workspace.take<u16>(groups * kept);
      arguments.transposed =
          workspace.take<u16>(groups * plan_.transposed_rows() * plan_.block_rows());
    }
    if (plan_.keeps_slopes(0) || plan_.keeps_slopes(shape_.hidden_layers)) {
      arguments.slopes = workspace.take<float>(groups * kept);
    }
    if (plan_.is_rectified(0)) arguments.masks = workspace.take<u8>(groups * kept / Patch::kSize);
    launch(workspace, unit_.kernel<MlpBackward>(), arguments, groups);
    return nn::Partials{pass.partials, static_cast<int>(groups)};
  }

  bool reads_overflow() const override { return true; }

 private:
  i64 blocks(const nn::MlpPass& pass) const {
    return ceil_div(pass.input.rows, plan_.block_rows());
  }

  MlpArguments prepare(nn::Workspace& workspace, const nn::MlpPass& pass, bool backward) const {
    MlpArguments arguments = plan_;
    arguments.pass = pass;
    arguments.tiny_inputs =
        nn::tiny_inputs(shape_, pass.input.columns, pass.input.dtype, !pass.map.is_identity());
    const i64 size = i64{plan_.shape.layers()} * plan_.shape.layer_size();
    arguments.forward_weights = workspace.take<u16>(size);
    arguments.backward_weights = workspace.take<u16>(backward ? size : 0);
    workspace.launch_items(PackWeights{plan_.shape, pass.parameters, arguments.forward_weights,
                                       arguments.backward_weights},
                           plan_.shape.layer_size());
    return arguments;
  }

  void launch(nn::Workspace& workspace, const Kernel& kernel, MlpArguments arguments,
              i64 groups) const {
    arguments.strayed = workspace.take<u32>(groups);
    workspace.queue().launch(kernel, arguments,
                             {groups, kMostSubGroups * unit_.lanes, plan_.scratch_bytes()});
    if (plan_.shape.precision != DType::float16) return;
    nn::redo_strays(workspace, {shape_, arguments.pass, arguments.strayed}, groups);
  }

  MatrixUnit unit_;
  nn::MlpShape shape_;
  MlpArguments plan_;
};

class TiledJets final : public nn::FusedJets {
 public:
  TiledJets(MatrixUnit unit, const nn::MlpShape& shape) : unit_(unit), shape_(shape) {}

  bool serves(nn::JetForm /*form*/, nn::Loss /*loss*/) override { return true; }

  void forward(nn::Workspace& workspace, const nn::JetPass& pass) override {
    launch(workspace, plan(workspace.device(), pass, false));
  }

  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients) override {
    JetArguments arguments = plan(workspace.device(), pass, true);
    if (sum_gradients) {
      arguments.pass.partials = workspace.zeros<float>(arguments.parts * pass.partial_stride());
    }
    launch(workspace, arguments);
    return {arguments.pass.partials, arguments.parts};
  }

 private:
  static i64 most_groups(const DeviceInfo& device, const JetArguments& plan) {
    constexpr i64 kGroupsPerCore = 4;
    return std::clamp<i64>(kMostFloats / (plan.floats_per_group() + plan.shape.partial_stride()), 1,
                           device.compute_units * kGroupsPerCore);
  }

  JetArguments plan(const DeviceInfo& device, const nn::JetPass& pass, bool is_backward) const {
    JetArguments arguments{shape_, pass, is_backward};
    arguments.parts =
        static_cast<int>(std::clamp<i64>(most_groups(device, arguments) / pass.members, 1,
                                         ceil_div(pass.rows_each(), arguments.samples())));
    return arguments;
  }

  void launch(nn::Workspace& workspace, JetArguments arguments) const {
    const i64 groups = std::min(arguments.tasks(), most_groups(workspace.device(), arguments));
    arguments.memory = workspace.take<float>(groups * arguments.floats_per_group());
    workspace.queue().launch(
        unit_.kernel<MlpJets>(), arguments,
        {groups, Block::group_size(arguments.split()), arguments.scratch_bytes()});
  }

  MatrixUnit unit_;
  nn::MlpShape shape_;
};

class TiledNetworks final : public nn::TunedNetworks {
 public:
  // The tallest block that fits, since each block adds its whole gradient to memory.
  std::unique_ptr<nn::FusedMlp> plan_mlp(Device device, const nn::MlpShape& shape) override {
    constexpr int kMostRowBits = 7;
    if (shape.precision == DType::float32 || !shape.is_uniform() ||
        nn::Float32Mlp::row_bytes(shape, true) > device.info().scratchpad_bytes) {
      return nullptr;
    }
    for (MlpArguments plan{UniformShape::of(shape), {}, kMostRowBits};
         plan.block_rows() >= kTileRows; --plan.row_bits) {
      if (plan.scratch_bytes() > device.info().scratchpad_bytes) continue;
      return std::make_unique<TiledMlp>(MatrixUnit::of(device), shape, plan);
    }
    return nullptr;
  }

  // Each block adds its whole gradient to memory, so a wider network is quicker layer by layer, as
  // GEMMs over all the rows.
  std::unique_ptr<nn::FusedJets> plan_jets(Device device, const nn::MlpShape& shape) override {
    constexpr int kWidest = 128;
    if (std::max({shape.inputs, shape.width, shape.outputs}) > kWidest) return nullptr;
    const auto unit = MatrixUnit::if_repaid(device);
    return unit ? std::make_unique<TiledJets>(*unit, shape) : nullptr;
  }
};

const backend::RegisterExtension<nn::TunedNetworks, TiledNetworks> kExtension;

}  // namespace
}  // namespace smalt::intel
