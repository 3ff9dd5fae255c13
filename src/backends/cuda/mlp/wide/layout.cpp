#include "backends/cuda/mlp/wide/layout.hpp"

#include <algorithm>

namespace smalt::cuda {

WideLayout::WideLayout(const nn::MlpShape& shape, const WideKernels& kernels)
    : shape_(shape),
      curved_(shape.activation != nn::Activation::none &&
              shape.activation != nn::Activation::relu &&
              shape.activation != nn::Activation::leaky_relu),
      one_chain_(shape.precision != DType::float32 &&
                 shape.layers() <= ChainArguments::kMostSteps &&
                 std::max({shape.inputs, shape.width, shape.outputs}) <= kernels.widest_tile()),
      input_columns_(kernels.tiles(shape.inputs).padded()),
      layers_(shape.layers()) {
  constexpr int kSignBytes = 32;  // For each row of a tile.
  BlockParts packed;
  // A GEMM whose results go to a plain matrix needs less padding.
  const auto place = [&](WeightsToPack weights, bool to_a_matrix) {
    const ColumnTiles tiles = kernels.tiles(weights.units, to_a_matrix ? 16 : kWideColumns);
    weights.tile = tiles.columns;
    weights.padded_units = tiles.padded();
    for (int part = 0; part < 2; ++part) {
      weights.padded_columns[part] = kernels.tiles(weights.columns[part]).padded();
    }
    weights.packed = packed.used();
    packed.take(weights.padded_units *
                (i64{sizeof(float)} + i64{weights.depth()} * operand_bytes(shape.precision)));
    return weights;
  };

  int column = 0;
  i64 kept = 0;
  for (int l = 0; l < shape.layers(); ++l) {
    const bool skips = l > 0 && shape.reads_inputs(l);
    const ColumnTiles tiles = kernels.tiles(shape.units(l));
    layers_[l] = {.forward = place({.source = shape.weight_offset(l),
                                    .biases = shape.biases ? shape.bias_offset(l) : -1,
                                    .unit_stride = shape.fan_in(l),
                                    .column_stride = 1,
                                    .units = shape.units(l),
                                    .columns = {l == 0 ? shape.inputs : shape.units_below(l),
                                                skips ? shape.inputs : 0}},
                                   l == shape.hidden_layers),
                  .first_column = column,
                  .columns = tiles.padded(),
                  .first_kept = kept};
    column += tiles.padded();
    kept += shape.activation == nn::Activation::relu ? tiles.count * i64{kSignBytes}
                                                     : tiles.padded() * size_of(shape.precision);
    if (l < shape.hidden_layers) widest_ = std::max(widest_, tiles.padded());
  }
  weight_bytes_[0] = packed.used();

  for (int l = 0; l < shape.layers(); ++l) {
    const auto transposed = [&](int first, int columns) {
      return WeightsToPack{.source = layers_[l].forward.source + first,
                           .unit_stride = 1,
                           .column_stride = shape.fan_in(l),
                           .units = columns,
                           .columns = {shape.units(l), 0}};
    };
    const int below = shape.units_below(l);
    layers_[l].to_below = place(transposed(0, below), false);
    layers_[l].to_inputs = place(transposed(below, shape.fan_in(l) - below), true);
  }
  weight_bytes_[1] = packed.used();
  add_gradient_parts(kernels);
}

void WideLayout::add_gradient_parts(const WideKernels& kernels) {
  for (int l = 0; l < shape_.layers(); ++l) {
    const Layer& own = layers_[l];
    GradientPart part{.first_delta = own.first_column,
                      .deltas = own.columns,
                      .weights = own.forward.source,
                      .biases = own.forward.biases,
                      .units = shape_.fan_out(l),
                      .pitch = shape_.fan_in(l)};
    const auto add = [&](int first, int padded, int columns) {
      part.first_input = first;
      part.inputs = padded;
      part.columns = columns;
      parts_.push_back(part);
      part.weights += columns;
      part.biases = -1;
      gradient_columns_ = std::max(gradient_columns_, kernels.tiles(columns).columns);
    };
    if (l > 0) add(layers_[l - 1].first_column, layers_[l - 1].columns, shape_.units_below(l));
    if (shape_.reads_inputs(l)) add(layers_.back().first_column, input_columns_, shape_.inputs);
  }
  for (GradientPart& part : parts_) {
    part.tiles = ceil_div(part.deltas, kWideRows) * ceil_div(part.inputs, gradient_columns_);
    gradient_tiles_ += part.tiles;
  }
}

i64 WideLayout::row_bytes(int components) const {
  const Layer& last = layers_.back();
  const i64 operands = 2 * i64{last.first_column} + input_columns_ + last.columns;
  const int kept = curved_ && components > 1 ? 2 * components + 1 : 1;
  return components * operands * operand_bytes(shape_.precision) + kept * last.first_kept;
}

u8* WideLayout::take_weights(BlockParts& memory, bool backward) const {
  return memory.take(weight_bytes_[int{backward}]);
}

std::array<u8*, 3> WideLayout::take_derivatives(BlockParts& memory, i64 rows, int count) const {
  std::array<u8*, 3> arrays{};
  for (int k = 0; k < (curved_ ? count : std::min(count, 1)); ++k) {
    arrays[k] = memory.take(rows * layers_.back().first_kept);
  }
  return arrays;
}

Sweep WideLayout::take_sweep(BlockParts& memory, i64 rows, bool of_values,
                             const SweepNeeds& needs) const {
  const Layer& last = layers_.back();
  const i64 column_bytes = rows * operand_bytes(shape_.precision);
  Sweep sweep;
  if (needs.operands) sweep.operands = memory.take(last.first_column * column_bytes);
  sweep.seeds.columns = needs.backward ? last.columns : input_columns_;
  sweep.seeds.data = memory.take(sweep.seeds.columns * column_bytes);
  if (needs.sums && curved_) sweep.sums = memory.take(rows * last.first_kept);
  if (!of_values && shape_.precision == DType::float16) sweep.row_scales = memory.take<float>(rows);
  if (needs.last_sums) sweep.last_sums = memory.take<float>(rows * shape_.outputs);
  if (needs.backward) sweep.losses = memory.take<float>(rows / 64);
  return sweep;
}

u8* WideLayout::take_spare(BlockParts& memory, i64 rows) const {
  return memory.take(rows * widest_ * operand_bytes(shape_.precision));
}

void WideLayout::take_segment(BlockParts& memory, i64 rows, int segment, bool done,
                              SweepArrays& arrays) const {
  const auto take = [&](int index, bool backward) {
    const bool of_values = index == forward_sweep(0);
    const bool last_sums = !backward && shape_.output_activation != nn::Activation::none;
    arrays.sweeps[index] = take_sweep(
        memory, rows, of_values,
        {.backward = backward, .operands = true, .sums = !of_values, .last_sums = last_sums});
    arrays.sweeps[index].done = done;
  };
  arrays.report = memory.take<RangeReport>(1);
  if (segment == 0) {
    arrays.weights = take_weights(memory, true);
    arrays.derivatives = take_derivatives(memory, rows, kTapedDerivatives);
    take(forward_sweep(0), false);
  } else {
    take(backward_sweep(nn::JetForm::of_order(segment - 1), 0), true);
    if (segment == 2) take(forward_sweep(1), false);
  }
}

}  // namespace smalt::cuda
