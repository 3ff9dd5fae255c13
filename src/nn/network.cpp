#include "nn/network.hpp"

#include <utility>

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
i64 Network::chunk_rows(int components) const {
  const i64 row_values = i64{round_up(encoding_->width() + 1, MlpShape::kPadding)} * components;
  i64 most = i64{1} << 30;
  if (mlp_) {
    const MlpShape& shape = mlp_->shape();
    const i64 hidden_values = i64{std::max(shape.width, shape.fan_out(0))} * (shape.layers() + 2);
    most = std::min(most / hidden_values, mlp_->most_rows(components));
  }
  const i64 budget = device_.info().throughput.chunk_values;
  return round_up(input_map_ ? most : std::min(most, budget / row_values), 64);
}

// A member with many rows keeps the device busy by itself, and may have a faster kernel alone.
bool Network::fuses_ensemble(const Inputs& inputs, i64 members) const {
  constexpr i64 kWorkWorthALaunch = 1 << 28;
  constexpr i64 kMostParameters = 1 << 28;  // They are all copied.
  return members > 1 && mlp_ && encoding_->parameter_count() == 0 && inputs.rows() > 0 &&
         inputs.rows() <= chunk_rows(1 << inputs.order) &&
         inputs.rows() / members * mlp_parameters_ < kWorkWorthALaunch &&
         members * mlp_parameters_ <= kMostParameters && mlp_->fuses_members(inputs);
}

// A tape would undo the bound on memory that chunks give, so only a call of one chunk has any.
i64 Network::tape_bytes(i64 rows, int segment) const {
  const i64 bytes = mlp_ && rows > 0 ? mlp_->tape_bytes(rows, segment) : 0;
  return bytes > 0 && rows <= chunk_rows(1 << segment / 2) ? bytes : 0;
}

Inputs Network::for_encoding(Inputs inputs) const {
  inputs.parameters = inputs.parameters.slice(mlp_parameters_, encoding_->parameter_count());
  return inputs;
}

Gradients Network::for_encoding(Gradients gradients, i64 first_row, i64 rows) const {
  if (gradients.input.data != nullptr) gradients.input = gradients.input.row_range(first_row, rows);
  if (!gradients.parameters.empty()) {
    gradients.parameters =
        gradients.parameters.slice(mlp_parameters_, encoding_->parameter_count());
  }
  return gradients;
}

MlpCall Network::encode(Workspace& workspace, const Inputs& inputs, int members) const {
  MlpCall call{.inputs = inputs, .members = members, .map = input_map_.value_or(InputMap{})};
  call.inputs.parameters = inputs.parameters.slice(0, mlp_parameters_ * members);
  if (input_map_) return call;
  const Mlp& mlp = *mlp_;  // NOLINT(bugprone-unchecked-optional-access)
  const int columns = mlp.shape().inputs;
  // Trained features may outgrow float16. If the MLP can look those up, the rest stay narrow.
  const bool half = mlp.shape().precision == DType::float16;
  const bool trained = encoding_->parameter_count() > 0;
  const bool narrow =
      !half || (encoding_->is_bounded() && (!trained || mlp.reads_overflow(inputs.order)));
  const bool overflows = half && narrow && trained;

  // A caller's allocator may be slow, so the matrices share one block.
  const bool by_column = inputs.order > 0 || !encoding_->prefers_rows(device_);
  const i64 rows = inputs.rows();
  const i64 size = rows * columns;
  const DType of_values = narrow ? mlp.shape().precision : DType::float32;
  const i64 floats = size * (inputs.highest_plane() + int{overflows});
  u8* next = workspace.take<u8>(size * size_of(of_values) + floats * i64{sizeof(float)}).data();
  const auto take = [&](DType dtype) {
    void* data = std::exchange(next, next + size * size_of(dtype));
    return Matrix{data, rows, columns, by_column ? 1 : columns, by_column ? rows : 1, dtype};
  };
  for (int s = 0; s <= inputs.highest_plane(); ++s) {
    call.inputs.x.plane[s] = take(s == 0 ? of_values : DType::float32);
  }
  Inputs own = for_encoding(inputs);
  if (overflows) own.overflow = call.inputs.overflow = take(DType::float32);
  encoding_->forward(workspace, own, call.inputs.x, columns);
  // The MLP spreads one feature that is not finite over its row's outputs.
  if (encoding_->spoiled_features() == Spoiled::perhaps_none) {
    spoil_rows(workspace, inputs, call.inputs.x.plane[0]);
  }
  return call;
}

void Network::forward(Workspace& workspace, const Inputs& inputs, const Matrix& output, int members,
                      Tape tape) const {
  forwards_.run(workspace.queue(), inputs.order << 1 | int{tape.empty()},
                [&] { launch_forward(workspace, inputs, output, members, tape); });
}

void Network::backward(Workspace& workspace, const Inputs& inputs, const Objective& objective,
                       const Gradients& gradients, int members, Tape tape) const {
  const int kind = inputs.order << 3 | int{tape.empty()} << 2 |
                   int{gradients.input.data != nullptr} << 1 | int{gradients.parameters.empty()};
  backwards_.run(workspace.queue(), kind,
                 [&] { launch_backward(workspace, inputs, objective, gradients, members, tape); });
}

void Network::launch_forward(Workspace& workspace, const Inputs& inputs, const Matrix& output,
                             int members, Tape tape) const {
  const auto run = [&](Workspace& memory, const Inputs& chunk, i64 first) {
    const Planes result = highest_only(chunk, output.row_range(first, chunk.rows()));
    if (mlp_) {
      MlpCall call = encode(memory, chunk, members);
      call.output = result;
      call.tape = tape;
      mlp_->forward(memory, call);
    } else {
      encoding_->forward(memory, chunk, result, outputs());
    }
    // A slope may be finite where the value is not.
    if (chunk.order > 0 || (!mlp_ && encoding_->spoiled_features() != Spoiled::all)) {
      spoil_rows(memory, chunk, result.plane[chunk.highest_plane()]);
    }
  };
  for_each_chunk(workspace, inputs, 1 << inputs.order, run);
}

View<float> Network::prepare_gradients(const Workspace& workspace, const Inputs& inputs,
                                       const Gradients& gradients, int members) const {
  const View<float> all = gradients.parameters;
  const View<float> of_mlp = all.slice(0, all.empty() ? 0 : mlp_parameters_ * members);
  const i64 overwritten = gradients.accumulate ? all.size()
                          : inputs.rows() == 0 ? 0
                                               : of_mlp.size();
  const View<u8> cleared = all.slice(overwritten, all.size() - overwritten).as<u8>();
  workspace.queue().fill(cleared.data(), 0, cleared.size());
  if (gradients.input.data != nullptr && !input_map_) {
    workspace.queue().fill(gradients.input.data, 0, gradients.input.extent() * i64{sizeof(float)});
  }
  return of_mlp;
}

void Network::launch_backward(Workspace& workspace, const Inputs& inputs,
                              const Objective& objective, const Gradients& gradients, int members,
                              Tape tape) const {
  const View<float> of_mlp = prepare_gradients(workspace, inputs, gradients, members);
  const bool for_input = gradients.input.data != nullptr;
  if (!for_input && gradients.parameters.empty()) return;

  const auto run = [&](Workspace& memory, const Inputs& chunk, i64 first) {
    const Objective part = objective.row_range(first, chunk.rows());
    Gradients own = for_encoding(gradients, first, chunk.rows());
    own.status = objective.status;
    if (!mlp_) {
      return encoding_->backward(memory, chunk, part.planes(chunk.highest_plane()), outputs(), own);
    }
    MlpCall call = encode(memory, chunk, members);
    call.objective = part;
    if (chunk.rows() == inputs.rows()) call.tape = tape;
    call.gradient = of_mlp;
    call.accumulate = gradients.accumulate || first > 0;
    const bool through_encoding = !input_map_ && (for_input || !own.parameters.empty());
    const int columns = mlp_->shape().inputs;
    if (input_map_) call.input_gradient = highest_only(chunk, own.input);
    for (int s = 0; s <= chunk.highest_plane() && through_encoding; ++s) {
      call.input_gradient.plane[s] = memory.matrix(chunk.rows(), columns, DType::float32, true);
    }
    mlp_->backward(memory, call);
    if (through_encoding) {
      encoding_->backward(memory, for_encoding(chunk), call.input_gradient, columns, own);
    }
  };
  for_each_chunk(workspace, inputs, 1 << inputs.order, run);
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
