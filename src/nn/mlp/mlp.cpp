#include "nn/mlp/mlp.hpp"

#include <algorithm>
#include <limits>

#include "kernels/nn/elementwise.hpp"
#include "kernels/nn/step.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

MlpPass pass_of(Workspace& workspace, const MlpCall& call) {
  View<const float> parameters = call.inputs.parameters.plane[0];
  if (reinterpret_cast<std::uintptr_t>(parameters.data()) % 16 != 0) {
    const View<float> aligned = workspace.take<float>(parameters.size());
    workspace.queue().copy(aligned.data(), parameters.data(), aligned.as<u8>().size());
    parameters = aligned;
  }
  return {.input = call.inputs.x.plane[0],
          .map = call.map,
          .parameters = parameters,
          .output = call.output.plane[0],
          .target = call.objective.target,
          .loss = call.objective.loss,
          .input_gradient = call.input_gradient.plane[0],
          .input_gradient_scale = call.objective.scale,
          .overflow = call.inputs.overflow};
}

// Plane s of a backward pass on jets is the gradient, with respect to the component that has the
// directions which s lacks, of the outputs' highest component.
JetPass jet_pass_of(const MlpCall& call) {
  const int highest = call.inputs.highest_plane();
  JetPass pass{.form = JetForm::of_order(call.inputs.order),
               .map = call.map,
               .members = call.members,
               .parameters = call.inputs.parameters.plane[0],
               .loss = call.objective.loss,
               .input_gradient_scale = call.objective.scale};
  for (int s = 0; s <= highest; ++s) {
    pass.input.of[s] = call.inputs.x.plane[s];
    pass.output.of[s] = call.output.plane[s];
    pass.input_gradient.of[highest ^ s] = call.input_gradient.plane[s];
  }
  if (call.objective.target.data != nullptr) {
    pass.output.of[0] = call.objective.of_values;
    pass.output.of[highest] = call.objective.target;
  }
  return pass;
}

bool has_constant_parameters(const Inputs& inputs) {
  return std::ranges::all_of(std::span(inputs.parameters.plane).subspan(1),
                             &View<const float>::empty);
}

// Whether the gradient is just the total of the partial sums, with nothing to scale, add or report.
bool is_a_plain_sum(const MlpCall& call) {
  const Objective& objective = call.objective;
  return objective.loss == Loss::external && objective.scale == 1 && objective.value.empty() &&
         objective.status.empty() && !call.accumulate;
}

// Only the first kind of fused kernel looks at the overflow itself.
void take_in_overflow(const Workspace& workspace, Inputs& inputs) {
  if (inputs.overflow.data == nullptr) return;
  workspace.launch_items(FillInOverflow{inputs.x.plane[0], inputs.overflow},
                         inputs.overflow.extent());
  inputs.x.plane[0] = inputs.overflow;
}

}  // namespace

Mlp::Mlp(Device device, const Config& config, int inputs, int outputs, DType precision)
    : settings_(config, inputs, outputs, precision) {
  if (auto* const tuned = device.tuned<TunedNetworks>()) {
    fused_ = tuned->plan_mlp(device, shape());
    jets_ = tuned->plan_jets(device, shape());
    streamed_ = tuned->plan_streamed(device, shape());
  }
}

std::vector<ParameterBlock> Mlp::parameter_blocks() const {
  std::vector<ParameterBlock> blocks;
  for (int layer = 0; layer < shape().layers(); ++layer) {
    blocks.push_back({concat("layers.", layer, ".weight"), shape().weight_offset(layer),
                      shape().fan_out(layer), shape().fan_in(layer)});
    if (shape().biases) {
      blocks.push_back({concat("layers.", layer, ".bias"), shape().bias_offset(layer),
                        shape().fan_out(layer), 0});
    }
  }
  return blocks;
}

bool Mlp::streams(const MlpCall& call) const {
  return call.members == 1 && has_constant_parameters(call.inputs) &&
         (!call.tape.empty() || streams(JetForm::of_order(call.inputs.order)));
}

bool Mlp::may_stream_varying(const MlpCall& call) const {
  return streamed_ && !has_constant_parameters(call.inputs);
}

bool Mlp::holds_values(const MlpCall& call) const {
  return fused_ && call.inputs.order == 0 && call.members == 1 && !streams(call);
}

bool Mlp::holds_jets(const Inputs& inputs, Loss loss) const {
  return has_constant_parameters(inputs) && holds_jets(JetForm::of_order(inputs.order), loss);
}

bool Mlp::fuses_members(const Inputs& inputs) const { return holds_jets(inputs, Loss::external); }

bool Mlp::reads_overflow(int order) const {
  return fused_ && order == 0 && fused_->reads_overflow() && !streams(JetForm{});
}

i64 Mlp::most_rows(int components) const {
  return streams(JetForm{components - 1}) ? streamed_->most_rows(components)
                                          : std::numeric_limits<i64>::max();
}

// Where only the derivatives would be streamed, so are the values that they will need.
i64 Mlp::tape_bytes(i64 rows, int segment) const {
  const JetForm form = JetForm::of_order(segment / 2);
  const bool tapes = streams(form) || (fused_ && streams(JetForm::of_order(1)));
  if (!tapes || rows > streamed_->most_rows(form.components())) return 0;
  return streamed_->tape_bytes(rows, segment);
}

void Mlp::forward(Workspace& workspace, MlpCall call) const {
  Workspace temporary = workspace.nested();
  for (View<const float>& plane : call.inputs.parameters.plane) {
    plane = with_frequency(temporary, plane);
  }
  if (holds_values(call) && fused_->forward(temporary, pass_of(temporary, call))) return;
  take_in_overflow(temporary, call.inputs);
  if (streams(call)) return streamed_->forward(temporary, jet_pass_of(call), call.tape);
  if (holds_jets(call.inputs, Loss::external)) return jets_->forward(temporary, jet_pass_of(call));
  if (may_stream_varying(call) &&
      streamed_->forward_varying(temporary, jet_pass_of(call), call.inputs.parameters)) {
    return;
  }
  forward_layerwise(temporary, shape(), call);
}

void Mlp::backward(Workspace& workspace, MlpCall call) const {
  Workspace temporary = workspace.nested();
  for (View<const float>& plane : call.inputs.parameters.plane) {
    plane = with_frequency(temporary, plane);
  }
  const bool sums = !call.gradient.empty();
  std::optional<Partials> partials;
  if (holds_values(call)) partials = fused_->backward(temporary, pass_of(temporary, call), sums);
  if (!partials) {
    take_in_overflow(temporary, call.inputs);
    if (streams(call)) {
      JetPass pass = jet_pass_of(call);
      if (is_a_plain_sum(call)) pass.partials = call.gradient;
      partials = streamed_->backward(temporary, pass, sums, call.tape);
    } else if (holds_jets(call.inputs, call.objective.loss)) {
      partials = jets_->backward(temporary, jet_pass_of(call), sums);
    } else if (may_stream_varying(call)) {
      partials =
          streamed_->backward_varying(temporary, jet_pass_of(call), call.inputs.parameters, sums);
    }
  }
  if (!partials) partials = backward_layerwise(temporary, shape(), call);
  sum_partials(temporary, *partials, call.objective, call.gradient, call.accumulate);
}

void Mlp::forward(Workspace& workspace, JetPass pass) const {
  Workspace temporary = workspace.nested();
  pass.parameters = with_frequency(temporary, pass.parameters);
  streams(pass.form) ? streamed_->forward(temporary, pass, {}) : jets_->forward(temporary, pass);
}

void Mlp::backward(Workspace& workspace, JetPass pass, View<float> gradient,
                   bool accumulate) const {
  Workspace temporary = workspace.nested();
  pass.parameters = with_frequency(temporary, pass.parameters);
  const bool sums = !gradient.empty();
  const Partials partials = streams(pass.form) ? streamed_->backward(temporary, pass, sums, {})
                                               : jets_->backward(temporary, pass, sums);
  sum_partials(temporary, partials, {}, gradient, accumulate);
}

// No kernel knows of SIREN's frequency. They are given the hidden layers' parameters times it, so
// by the chain rule their gradient needs the same factor.
void Mlp::scale_by_frequency(const Workspace& workspace, View<const float> from, View<float> to,
                             i64 length, i64 stride) const {
  const int last = shape().hidden_layers;
  workspace.launch_items(ScaleHiddenLayers{.from = from,
                                           .to = to,
                                           .length = length,
                                           .stride = stride,
                                           .parameters = shape().parameter_count(),
                                           .end_of_weights = shape().weight_offset(last),
                                           .first_bias = shape().bias_offset(0),
                                           .end_of_biases = shape().bias_offset(last),
                                           .factor = settings_.sine_frequency.value_or(1)},
                         to.size());
}

View<const float> Mlp::with_frequency(Workspace& workspace, View<const float> parameters) const {
  if (!settings_.sine_frequency || parameters.empty()) return parameters;
  const View<float> scaled = workspace.take<float>(parameters.size());
  scale_by_frequency(workspace, parameters, scaled, scaled.size(), scaled.size());
  return scaled;
}

void Mlp::sum_partials(const Workspace& workspace, const Partials& partials,
                       const Objective& objective, View<float> gradient, bool accumulate) const {
  if (gradient.empty()) return;
  const i64 stride = partials.values.size() / partials.count;
  if (settings_.sine_frequency) {
    scale_by_frequency(workspace, partials.values, partials.values, gradient.size(), stride);
  }
  if (partials.values.data() == gradient.data()) return;
  const i64 columns = gradient.size() + 1;
  const int lanes = partials.count <= SumPartials::kFew ? 1 : SumPartials::kLanes;
  LaunchShape launch =
      shape_for_items(workspace.device(), columns * lanes, ceil_div(partials.count, lanes));
  launch.scratch_bytes = SumPartials::kScratchBytes;
  workspace.queue().launch(SumPartials{partials.values, partials.count, stride, objective.scale,
                                       accumulate, gradient, objective.value, objective.status},
                           launch);
}

}  // namespace smalt::nn
