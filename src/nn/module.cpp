#include "smalt/module.hpp"

#include <limits>

#include "nn/axis_derivatives.hpp"
#include "smalt/error.hpp"
#include "smalt/interrupt.hpp"

namespace smalt {
namespace {

void check_parameters(const nn::Network& network, const ModuleCall& call, i64 size,
                      std::string_view what) {
  if (size % call.members == 0 && size / call.members == network.parameter_count()) return;
  throw std::invalid_argument(
      concat(what, " has ", size, " values; the model has ", network.parameter_count(),
             call.members == 1 ? "" : concat(" for each of ", call.members, " members")));
}

nn::Inputs checked_inputs(const nn::Network& network, const ModuleCall& call) {
  if (call.queue.device() != network.device()) {
    throw std::invalid_argument(concat("the call is on ", call.queue.device().name(),
                                       ", but the module is on ", network.device().name()));
  }
  if (call.directions.size() > nn::kMaxOrder) {
    throw std::invalid_argument(concat("the call has ", call.directions.size(),
                                       " directions; the limit is ", nn::kMaxOrder));
  }
  nn::check_matrix(call.input, "the input", network.inputs());
  if (call.members < 1 || call.input.rows % call.members != 0) {
    throw std::invalid_argument(concat("the call has ", call.members, " members; give a number ",
                                       "that divides its ", call.input.rows, " rows"));
  }
  check_parameters(network, call, call.parameters.size(), "params");
  nn::Inputs inputs{.x = {{call.input}},
                    .parameters = {{call.parameters}},
                    .batch = call.input.rows / call.members,
                    .max_level = nn::checked_max_level(network.encoding(), call.max_level)};
  for (const ModuleCall::Direction& direction : call.directions) {
    if (direction.input.data != nullptr) {
      nn::check_matrix(direction.input, "a direction", network.inputs(), call.input.rows);
    }
    if (!direction.parameters.empty()) {
      check_parameters(network, call, direction.parameters.size(), "a direction");
    }
    const int plane = 1 << inputs.order++;
    inputs.x.plane[plane] = direction.input;
    inputs.parameters.plane[plane] = direction.parameters;
  }
  return inputs;
}

nn::Gradients checked_gradients(const nn::Network& network, const ModuleCall& call,
                                View<float> of_input, View<float> of_parameters) {
  nn::Gradients gradients{.parameters = of_parameters, .deterministic = call.deterministic};
  if (!of_parameters.empty()) check_parameters(network, call, of_parameters.size(), "the gradient");
  if (of_input.empty()) return gradients;
  if (of_input.size() != call.input.rows * network.inputs()) {
    throw std::invalid_argument(concat("the input's gradient has ", of_input.size(),
                                       " values; the input has ",
                                       call.input.rows * network.inputs()));
  }
  gradients.input = Matrix::row_major(of_input.data(), call.input.rows, network.inputs());
  return gradients;
}

void check_derivatives(const nn::Network& network, const ModuleCall& call,
                       const AxisDerivatives& all) {
  if (!call.directions.empty()) {
    throw std::invalid_argument("a call for derivatives along the axes takes no directions");
  }
  const i64 columns = i64{network.outputs()} * network.inputs();
  if (columns > std::numeric_limits<int>::max()) {
    throw std::invalid_argument(
        concat("a row's Jacobian would have ", columns, " values; the limit is 2^31 - 1"));
  }
  const auto check = [&](const Matrix& matrix, std::string_view what, i64 width) {
    if (matrix.data == nullptr) return;
    nn::check_matrix(matrix, what, static_cast<int>(width), call.input.rows);
  };
  check(all.value, "the output", network.outputs());
  check(all.first, "the Jacobian", columns);
  check(all.second, "the second derivative", columns);
}

// One member's share of an ensemble's arrays.
struct Member {
  i64 index;
  i64 rows;
  i64 parameters;

  Matrix of(const Matrix& all) const {
    return all.data == nullptr ? all : all.row_range(index * rows, rows);
  }

  nn::Inputs of(nn::Inputs all) const {
    all.x = all.x.row_range(index * rows, rows);
    all.parameters = all.parameters.slice(index * parameters, parameters);
    return all;
  }

  AxisDerivatives of(const AxisDerivatives& all) const {
    return {of(all.value), of(all.first), of(all.second)};
  }

  nn::Gradients of(nn::Gradients all) const {
    all.input = of(all.input);
    if (!all.parameters.empty()) {
      all.parameters = all.parameters.slice(index * parameters, parameters);
    }
    return all;
  }
};

template <class Body>
void for_each_member(const nn::Network& network, const ModuleCall& call, const Body& body) {
  for (i64 index = 0; index < call.members; ++index) {
    if (index > 0) check_interrupt();
    nn::Workspace workspace(call.queue, call.allocator);
    body(workspace, Member{index, call.input.rows / call.members, network.parameter_count()});
  }
}

}  // namespace

Module::Module(Device device, int n_input_dims, std::optional<int> n_output_dims,
               const std::optional<std::string>& encoding,
               const std::optional<std::string>& network, DType precision) {
  const nn::Network::Description description{
      n_input_dims,
      n_output_dims,
      nn::Config::parse(encoding.value_or("{}"), "encoding"),
      encoding ? "OneBlob" : "Identity",
      network ? std::optional(nn::Config::parse(*network, "network")) : std::nullopt,
      precision};
  network_ = std::make_shared<nn::Network>(device, description);
  description.encoding.warn_of_typos();
  hyperparams_ = description.encoding.resolved();
  if (description.network) {
    description.network->warn_of_typos();
    hyperparams_ = concat(R"({"otype":"NetworkWithInputEncoding","encoding":)", hyperparams_,
                          R"(,"network":)", description.network->resolved(), "}");
  }
}

Device Module::device() const { return network_->device(); }

int Module::n_input_dims() const { return network_->inputs(); }

int Module::n_output_dims() const { return network_->outputs(); }

i64 Module::n_params() const { return network_->parameter_count(); }

int Module::n_levels() const { return network_->encoding().levels(); }

std::vector<ParameterBlock> Module::parameter_blocks() const {
  return network_->parameter_blocks();
}

std::vector<float> Module::initial_params(u64 seed) const {
  return network_->initial_parameters(seed);
}

std::string Module::encoding_layout() const { return network_->encoding().layout(); }

bool Module::grid_indexing_is_ambiguous() const {
  return network_->encoding().indexing_is_ambiguous();
}

void Module::forward(const ModuleCall& call, const Matrix& output) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  nn::check_matrix(output, "the output", n_output_dims(), inputs.rows());
  if (network_->fuses_ensemble(inputs, call.members)) {
    nn::Workspace workspace(call.queue, call.allocator);
    return network_->forward(workspace, inputs, output, static_cast<int>(call.members));
  }
  for_each_member(*network_, call, [&](nn::Workspace& workspace, const Member& member) {
    network_->forward(workspace, member.of(inputs), member.of(output));
  });
}

void Module::backward(const ModuleCall& call, const Matrix& output_gradient,
                      View<float> input_gradient, View<float> parameter_gradient) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  nn::check_matrix(output_gradient, "the output's gradient", n_output_dims(), inputs.rows());
  const nn::Gradients gradients =
      checked_gradients(*network_, call, input_gradient, parameter_gradient);
  if (network_->fuses_ensemble(inputs, call.members)) {
    nn::Workspace workspace(call.queue, call.allocator);
    return network_->backward(workspace, inputs, {.target = output_gradient}, gradients,
                              static_cast<int>(call.members));
  }
  for_each_member(*network_, call, [&](nn::Workspace& workspace, const Member& member) {
    network_->backward(workspace, member.of(inputs), {.target = member.of(output_gradient)},
                       member.of(gradients));
  });
}

void Module::derivatives(const ModuleCall& call, const AxisDerivatives& results) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  check_derivatives(*network_, call, results);
  if (inputs.rows() == 0) return;
  for_each_member(*network_, call, [&](nn::Workspace& workspace, const Member& member) {
    nn::forward_along_axes(*network_, workspace, member.of(inputs), member.of(results));
  });
}

void Module::derivatives_backward(const ModuleCall& call, const AxisDerivatives& result_gradients,
                                  View<float> input_gradient,
                                  View<float> parameter_gradient) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  check_derivatives(*network_, call, result_gradients);
  const nn::Gradients gradients =
      checked_gradients(*network_, call, input_gradient, parameter_gradient);
  const auto& [value, first, second] = result_gradients;
  if (inputs.rows() == 0 ||
      (value.data == nullptr && first.data == nullptr && second.data == nullptr)) {
    for (const View<float> gradient : {input_gradient, parameter_gradient}) {
      call.queue.fill(gradient.data(), 0, gradient.as<u8>().size());
    }
    return;
  }
  for_each_member(*network_, call, [&](nn::Workspace& workspace, const Member& member) {
    nn::backward_along_axes(*network_, workspace, member.of(inputs), member.of(result_gradients),
                            member.of(gradients));
  });
}

}  // namespace smalt
