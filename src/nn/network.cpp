#include "nn/network.hpp"

#include "kernels/nn/elementwise.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

bool is_compute_type(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32;
}

int checked_width(int value, const char* name) {
  if (value < 1 || value > kMaxColumns) {
    throw std::invalid_argument(concat(name, " is ", value, "; give 1 to ", kMaxColumns));
  }
  return value;
}

Planes highest_only(const Inputs& inputs, const Matrix& matrix) {
  Planes planes;
  planes.plane[inputs.highest_plane()] = matrix;
  return planes;
}

void spoil_rows(const Workspace& workspace, const Inputs& inputs, const Matrix& features) {
  const Matrix& x = inputs.x.plane[0];
  workspace.launch_items(SpoilRows{x, features}, x.rows, 4 * x.columns);
}

}  // namespace

Network::Network(Device device, const Description& description)
    : device_(device),
      inputs_(checked_width(description.inputs, "n_input_dims")),
      encoding_(
          make_encoding(device, description.encoding, inputs_, description.default_encoding)) {
  if (!is_compute_type(description.precision)) {
    throw std::invalid_argument(
        concat("precision is ", description.precision, "; choose from float16, bfloat16, float32"));
  }
  if (description.network) {
    if (encoding_->width() == 0)
      description.encoding.reject("otype", "it gives the network no input");
    mlp_.emplace(device, *description.network, encoding_->width(),
                 checked_width(description.outputs.value_or(0), "n_output_dims"),
                 description.precision);
    mlp_parameters_ = mlp_->shape().parameter_count();
    input_map_ = encoding_->as_input_map();
  }
  if (parameter_count() > kMaxParameters) {
    throw std::invalid_argument(concat("the model would have ", parameter_count(),
                                       " parameters; the limit is ", kMaxParameters));
  }
}

std::vector<float> Network::initial_parameters(u64 seed) const {
  std::vector<float> parameters(parameter_count());
  Pcg32 random(seed);
  if (mlp_) mlp_->initialize(random, std::span(parameters).first(mlp_parameters_));
  encoding_->initialize(random, std::span(parameters).subspan(mlp_parameters_));
  return parameters;
}

std::vector<ParameterBlock> Network::parameter_blocks() const {
  std::vector<ParameterBlock> blocks =
      mlp_ ? mlp_->parameter_blocks() : std::vector<ParameterBlock>{};
  for (ParameterBlock& block : encoding_->parameter_blocks()) {
    block.offset += mlp_parameters_;
    blocks.push_back(std::move(block));
  }
  return blocks;
}

// Chunks bound the memory for encoded features, and for what the launches of a split MLP hand on.
// Their size depends on no thread count, so neither does the order of any sum.
template <class Body>
void Network::for_each_chunk(Workspace& workspace, const Inputs& inputs, const Body& body) const {
  const i64 budget = workspace.device().kind == DeviceKind::gpu ? 64 << 20 : 2 << 20;
  const i64 row_values = i64{round_up(encoding_->width() + 1, MlpShape::kPadding)} << inputs.order;
  const i64 hidden_values = mlp_ ? i64{mlp_->shape().fan_out(0)} * (mlp_->shape().layers() + 2) : 1;
  const i64 most = (i64{1} << 30) / hidden_values;
  const i64 chunk = round_up(input_map_ ? most : std::min(most, budget / row_values), 64);
  for (i64 first = 0; first < inputs.rows(); first += chunk) {
    Workspace memory = workspace.nested();
    body(memory, inputs.row_range(first, std::min(chunk, inputs.rows() - first)), first);
  }
}

Inputs Network::for_encoding(Inputs inputs) const {
  inputs.parameters = inputs.parameters.slice(mlp_parameters_, encoding_->parameter_count());
  return inputs;
}

MlpCall Network::encode(Workspace& workspace, const Inputs& inputs) const {
  MlpCall call{.inputs = inputs, .map = input_map_.value_or(InputMap{})};
  call.inputs.parameters = inputs.parameters.slice(0, mlp_parameters_);
  if (input_map_) return call;
  const bool by_column = inputs.order > 0 || !encoding_->prefers_rows(device_);
  const MlpShape& shape = mlp_->shape();  // NOLINT(bugprone-unchecked-optional-access)
  const bool in_range = shape.precision != DType::float16 || encoding_->is_bounded();
  for (int s = 0; s <= inputs.highest_plane(); ++s) {
    const DType dtype = s == 0 && in_range ? shape.precision : DType::float32;
    call.inputs.x.plane[s] = workspace.matrix(inputs.rows(), shape.inputs, dtype, by_column);
  }
  encoding_->forward(workspace, for_encoding(inputs), call.inputs.x, shape.inputs);
  // The MLP spreads one feature that is not finite over its row's outputs.
  if (encoding_->spoiled_features() == Spoiled::perhaps_none) {
    spoil_rows(workspace, inputs, call.inputs.x.plane[0]);
  }
  return call;
}

void Network::forward(Workspace& workspace, const Inputs& inputs, const Matrix& output) const {
  forwards_.run(workspace.queue(), inputs.order,
                [&] { launch_forward(workspace, inputs, output); });
}

void Network::backward(Workspace& workspace, const Inputs& inputs, const Objective& objective,
                       const Gradients& gradients) const {
  const int kind = inputs.order << 2 | int{gradients.input.data != nullptr} << 1 |
                   int{gradients.parameters.empty()};
  backwards_.run(workspace.queue(), kind,
                 [&] { launch_backward(workspace, inputs, objective, gradients); });
}

void Network::launch_forward(Workspace& workspace, const Inputs& inputs,
                             const Matrix& output) const {
  for_each_chunk(workspace, inputs, [&](Workspace& memory, const Inputs& chunk, i64 first) {
    const Planes result = highest_only(chunk, output.row_range(first, chunk.rows()));
    if (mlp_) {
      MlpCall call = encode(memory, chunk);
      call.output = result;
      mlp_->forward(memory, call);
    } else {
      encoding_->forward(memory, chunk, result, outputs());
    }
    // A slope may be finite where the value is not.
    if (chunk.order > 0 || (!mlp_ && encoding_->spoiled_features() != Spoiled::all)) {
      spoil_rows(memory, chunk, result.plane[chunk.highest_plane()]);
    }
  });
}

void Network::launch_backward(Workspace& workspace, const Inputs& inputs,
                              const Objective& objective, const Gradients& gradients) const {
  const bool for_input = gradients.input.data != nullptr;
  const bool for_parameters = !gradients.parameters.empty();
  const View<float> of_mlp = gradients.parameters.slice(0, for_parameters ? mlp_parameters_ : 0);
  const View<float> of_encoding =
      gradients.parameters.slice(of_mlp.size(), gradients.parameters.size() - of_mlp.size());
  // Encodings add to their gradients.
  const View<u8> cleared = (inputs.rows() == 0 ? gradients.parameters : of_encoding).as<u8>();
  workspace.queue().fill(cleared.data(), 0, cleared.size());
  if (!for_input && !for_parameters) return;
  if (for_input && !input_map_) {
    workspace.queue().fill(gradients.input.data, 0, gradients.input.extent() * i64{sizeof(float)});
  }

  for_each_chunk(workspace, inputs, [&](Workspace& memory, const Inputs& chunk, i64 first) {
    const Matrix target = objective.target.row_range(first, chunk.rows());
    const Gradients own{for_input ? gradients.input.row_range(first, chunk.rows()) : Matrix{},
                        of_encoding, gradients.deterministic, objective.status};
    if (!mlp_) return encoding_->backward(memory, chunk, {{target}}, outputs(), own);
    MlpCall call = encode(memory, chunk);
    call.objective = objective;
    call.objective.target = target;
    call.gradient = of_mlp;
    call.accumulate = first > 0;
    const bool through_encoding = !input_map_ && (for_input || !of_encoding.empty());
    const int columns = mlp_->shape().inputs;
    if (input_map_) call.input_gradient = highest_only(chunk, own.input);
    for (int s = 0; s <= chunk.highest_plane() && through_encoding; ++s) {
      call.input_gradient.plane[s] = memory.matrix(chunk.rows(), columns, DType::float32, true);
    }
    mlp_->backward(memory, call);
    if (through_encoding) {
      encoding_->backward(memory, for_encoding(chunk), call.input_gradient, columns, own);
    }
  });
}

void check_matrix(const Matrix& matrix, std::string_view what, int columns,
                  std::optional<i64> rows) {
  if (!is_compute_type(matrix.dtype)) {
    throw TypeError(
        concat(what, " has dtype ", matrix.dtype, "; give float16, bfloat16 or float32"));
  }
  if (matrix.columns != columns || matrix.rows != rows.value_or(matrix.rows)) {
    throw std::invalid_argument(concat(what, " has shape (", matrix.rows, ", ", matrix.columns,
                                       "); the model needs (", rows ? concat(*rows) : "rows", ", ",
                                       columns, ")"));
  }
}

}  // namespace smalt::nn
