#include "smalt/module.hpp"

#include "nn/network.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

void check_parameters(const nn::Network& network, i64 size, std::string_view what) {
  if (size != network.parameter_count()) {
    throw std::invalid_argument(
        concat(what, " has ", size, " values; the model has ", network.parameter_count()));
  }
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
  check_parameters(network, call.parameters.size(), "params");
  nn::Inputs inputs{
      .x = {{call.input}}, .parameters = {{call.parameters}}, .batch = call.input.rows};
  for (const ModuleCall::Direction& direction : call.directions) {
    if (direction.input.data != nullptr) {
      nn::check_matrix(direction.input, "a direction", network.inputs(), call.input.rows);
    }
    if (!direction.parameters.empty()) {
      check_parameters(network, direction.parameters.size(), "a direction");
    }
    const int plane = 1 << inputs.order++;
    inputs.x.plane[plane] = direction.input;
    inputs.parameters.plane[plane] = direction.parameters;
  }
  return inputs;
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

std::vector<ParameterBlock> Module::parameter_blocks() const {
  return network_->parameter_blocks();
}

std::vector<float> Module::initial_params(u64 seed) const {
  return network_->initial_parameters(seed);
}

bool Module::grid_indexing_is_ambiguous() const {
  return network_->encoding().indexing_is_ambiguous();
}

void Module::forward(const ModuleCall& call, const Matrix& output) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  nn::check_matrix(output, "the output", n_output_dims(), inputs.rows());
  nn::Workspace workspace(call.queue, call.allocator);
  network_->forward(workspace, inputs, output);
}

void Module::backward(const ModuleCall& call, const Matrix& output_gradient,
                      View<float> input_gradient, View<float> parameter_gradient) const {
  const nn::Inputs inputs = checked_inputs(*network_, call);
  nn::check_matrix(output_gradient, "the output's gradient", n_output_dims(), inputs.rows());
  nn::Gradients gradients{.parameters = parameter_gradient, .deterministic = call.deterministic};
  if (!parameter_gradient.empty())
    check_parameters(*network_, parameter_gradient.size(), "the gradient");
  if (!input_gradient.empty()) {
    if (input_gradient.size() != inputs.rows() * n_input_dims()) {
      throw std::invalid_argument(concat("the input's gradient has ", input_gradient.size(),
                                         " values; the input has ",
                                         inputs.rows() * n_input_dims()));
    }
    gradients.input = Matrix::row_major(input_gradient.data(), inputs.rows(), n_input_dims());
  }
  nn::Workspace workspace(call.queue, call.allocator);
  network_->backward(workspace, inputs, {.target = output_gradient}, gradients);
}

}  // namespace smalt
