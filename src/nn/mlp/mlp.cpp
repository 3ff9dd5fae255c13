#include "nn/mlp/mlp.hpp"

#include <cmath>

#include "kernels/nn/step.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

constexpr int kMaxHiddenLayers = 256;
constexpr int kMaxWidth = 1 << 14;

Activation read_activation(const Config& config, const char* key, std::string_view fallback) {
  using enum Activation;
  return config.choice<Activation>(key, fallback,
                                   {{"None", none},
                                    {"ReLU", relu},
                                    {"LeakyReLU", leaky_relu},
                                    {"Exponential", exponential},
                                    {"Sigmoid", sigmoid},
                                    {"Tanh", tanh},
                                    {"Sine", sine},
                                    {"SiLU", silu},
                                    {"Softplus", softplus},
                                    {"Squareplus", squareplus},
                                    {"Linear", none}});
}

MlpShape read_shape(const Config& config, int inputs, int outputs, DType precision) {
  const bool swiftnet = config.choice<bool>("otype", "MLP",
                                            {{"FullyFusedMLP", false},
                                             {"MegakernelMLP", false},
                                             {"CutlassMLP", false},
                                             {"MLP", false},
                                             {"SwiftNetMLP", true}});
  const i64 depth = config.integer("n_hidden_layers", swiftnet ? 2 : 5, 0, kMaxHiddenLayers);
  const i64 width = config.integer("n_neurons", swiftnet ? 64 : 128, depth > 0 ? 1 : 0, kMaxWidth);
  return {round_up(inputs, MlpShape::kPadding),
          static_cast<int>(width),
          static_cast<int>(depth),
          outputs,
          read_activation(config, "activation", "ReLU"),
          read_activation(config, "output_activation", "None"),
          config.flag("use_biases", false),
          precision};
}

}  // namespace

Mlp::Mlp(Device device, const Config& config, int inputs, int outputs, DType precision)
    : shape_(read_shape(config, inputs, outputs, precision)),
      tuned_(device.tuned<TunedNetworks>()),
      fused_(tuned_ != nullptr ? tuned_->plan_mlp(device, shape_) : nullptr) {}

// Xavier's uniform distribution, or SIREN's for sines. Biases start at zero and take no draws.
void Mlp::initialize(Pcg32& random, std::span<float> parameters) const {
  std::ranges::fill(parameters, 0);
  for (int layer = 0; layer < shape_.layers(); ++layer) {
    const auto fan_in = static_cast<float>(shape_.fan_in(layer));
    const auto fan_out = static_cast<float>(shape_.fan_out(layer));
    float range = std::sqrt(6 / (fan_in + fan_out));
    if (shape_.activation == Activation::sine)
      range = layer == 0 ? 30 / fan_in : std::sqrt(6 / fan_in);
    const i64 end = shape_.weight_offset(layer + 1);
    for (i64 i = shape_.weight_offset(layer); i < end; ++i) {
      parameters[i] = random.uniform() * 2 * range - range;
    }
  }
}

std::vector<ParameterBlock> Mlp::parameter_blocks() const {
  std::vector<ParameterBlock> blocks;
  for (int layer = 0; layer < shape_.layers(); ++layer) {
    blocks.push_back({concat("layers.", layer, ".weight"), shape_.weight_offset(layer),
                      shape_.fan_out(layer), shape_.fan_in(layer)});
    if (shape_.biases) {
      blocks.push_back(
          {concat("layers.", layer, ".bias"), shape_.bias_offset(layer), shape_.fan_out(layer), 0});
    }
  }
  return blocks;
}

std::optional<MlpPass> Mlp::fused_pass(Workspace& workspace, const MlpCall& call) const {
  if (!fused_ || call.inputs.order > 0) return std::nullopt;
  View<const float> parameters = call.inputs.parameters.plane[0];
  if (reinterpret_cast<std::uintptr_t>(parameters.data()) % 16 != 0) {
    const View<float> aligned = workspace.take<float>(parameters.size());
    workspace.queue().copy(aligned.data(), parameters.data(), aligned.as<u8>().size());
    parameters = aligned;
  }
  return MlpPass{call.inputs.x.plane[0],
                 call.map,
                 parameters,
                 call.output.plane[0],
                 call.objective.target,
                 call.objective.loss,
                 call.input_gradient.plane[0],
                 call.objective.scale};
}

void Mlp::forward(Workspace& workspace, const MlpCall& call) const {
  Workspace temporary = workspace.nested();
  const auto pass = fused_pass(temporary, call);
  if (!pass || !fused_->forward(temporary, *pass)) forward_layerwise(temporary, shape_, call);
}

void Mlp::backward(Workspace& workspace, const MlpCall& call) const {
  Workspace temporary = workspace.nested();
  std::optional<Partials> partials;
  if (const auto pass = fused_pass(temporary, call)) {
    partials = fused_->backward(temporary, *pass, !call.gradient.empty());
  }
  if (!partials) partials = backward_layerwise(temporary, shape_, call);
  if (call.gradient.empty()) return;

  const Objective& objective = call.objective;
  const i64 columns = call.gradient.size() + 1;
  LaunchShape shape = shape_for_items(workspace.device(), columns * SumPartials::kLanes,
                                      ceil_div(partials->count, SumPartials::kLanes));
  shape.scratch_bytes = SumPartials::kScratchBytes;
  workspace.queue().launch(
      SumPartials{partials->values, partials->count, shape_.partial_stride(), objective.scale,
                  call.accumulate, call.gradient, objective.value, objective.status},
      shape);
}

}  // namespace smalt::nn
