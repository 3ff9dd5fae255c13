#include "smalt/module.hpp"

#include <limits>

#include "nn/axis_derivatives.hpp"
#include "smalt/error.hpp"
#include "smalt/interrupt.hpp"

namespace smalt {
namespace {

constexpr int kTapeSegments = 3;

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

// The call reads or fills the tape's first `usable` segments.
void check_tape(const nn::Network& network, const ModuleCall& call, std::size_t usable) {
  if (call.members > 1) usable = 0;
  if (call.tape.size() > usable) {
    throw std::invalid_argument(
        concat("the tape has ", call.tape.size(), " segments; this call can use ", usable));
  }
  for (int segment = 0; segment < std::ssize(call.tape); ++segment) {
    const View<u8> given = call.tape[segment];
    const i64 bytes = network.tape_bytes(call.input.rows, segment);
    if (bytes == 0) {
      throw std::invalid_argument(
          concat("this call has no use for segment ", segment, " of the tape; leave it out"));
    }
    if (given.size() != bytes || reinterpret_cast<std::uintptr_t>(given.data()) % 64 != 0) {
      throw std::invalid_argument(concat("segment ", segment, " of the tape has ", given.size(),
                                         " bytes; give ", bytes, ", aligned to 64"));
    }
  }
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

  nn::Objective of(const nn::Objective& all) const { return all.row_range(index * rows, rows); }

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

i64 Module::tape_bytes(i64 rows, int segment) const {
  return segment >= 0 && segment < kTapeSegments ? network_->tape_bytes(rows, segment) : 0;
}

void Module::forward(const ModuleCall& call, const Matrix& output) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  nn::check_matrix(output, "the output", n_output_dims(), inputs.rows());
  check_tape(*network_, call, inputs.order == 0 ? 1 : 0);
  if (network_->fuses_ensemble(inputs, call.members)) {
    nn::Workspace workspace(call.queue, call.allocator);
    return network_->forward(workspace, inputs, output, static_cast<int>(call.members));
  }
  for_each_member(*network_, call, [&](nn::Workspace& workspace, const Member& member) {
    network_->forward(workspace, member.of(inputs), member.of(output), 1, call.tape);
  });
}

void Module::backward(const ModuleCall& call, const Matrix& output_gradient,
                      View<float> input_gradient, View<float> parameter_gradient,
                      const Matrix& value_gradient) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  nn::check_matrix(output_gradient, "the output's gradient", n_output_dims(), inputs.rows());
  const bool adds_values = value_gradient.data != nullptr;
  if (adds_values) {
    nn::check_matrix(value_gradient, "the value's gradient", n_output_dims(), inputs.rows());
    if (inputs.order == 0) {
      throw std::invalid_argument("a call without directions takes just the output's gradient");
    }
  }
  check_tape(*network_, call, std::min(inputs.order + (adds_values ? 1 : 2), kTapeSegments));
  const nn::Objective objective{.target = output_gradient, .of_values = value_gradient};
  const nn::Gradients gradients =
      checked_gradients(*network_, call, input_gradient, parameter_gradient);
  if (network_->fuses_ensemble(inputs, call.members)) {
    nn::Workspace workspace(call.queue, call.allocator);
    return network_->backward(workspace, inputs, objective, gradients,
                              static_cast<int>(call.members));
  }
  for_each_member(*network_, call, [&](nn::Workspace& workspace, const Member& member) {
    network_->backward(workspace, member.of(inputs), member.of(objective), member.of(gradients), 1,
                       call.tape);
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
