#include "backends/cuda/mlp/wide/launcher.hpp"

#include <algorithm>
#include <array>

#include "backends/cuda/mlp/planner.hpp"

namespace smalt::cuda {

// One call's GEMMs, the arrays between them, and their launches.
class WideMlp::Pass {
 public:
  Pass(WideMlp& mlp, nn::Workspace& workspace, const nn::MlpPass& pass)
      : mlp_(mlp),
        shape_(mlp.shape_),
        pass_(pass),
        queue_(workspace.queue()),
        backward_(pass.target.data != nullptr),
        rows_(round_up(pass.input.rows, kWideRows)) {
    // A caller's allocator may be slow, so the arrays are measured first, and then share one block.
    lay_out();
    next_ = reinterpret_cast<std::uintptr_t>(workspace.take<u8>(next_ - kAlignment).data());
    lay_out();
  }

  View<const u32> strayed() const { return {&report_->strayed, 1}; }

  void forward() const {
    pack_weights();
    const nn::TinyInputs tiny =
        nn::tiny_inputs(shape_, pass_.input.columns, pass_.input.dtype, !pass_.map.is_identity());
    const bool matters = tiny != nn::TinyInputs::together || sums_gradients();
    queue_.launch(mlp_.pack_inputs_,
                  PackInputsArguments{pass_.input, pass_.map, shape_.inputs,
                                      matters ? tiny : nn::TinyInputs::ignored, inputs_, report_},
                  {rows_ / 64, kWideThreads});
    launch_chains(std::span(gemms_).first(shape_.layers() - int{!needs_outputs()}));
  }

  void backward(int partials) const {
    queue_.launch(
        mlp_.pack_deltas_,
        PackDeltasArguments{sums_, needs_outputs(), pass_.target, pass_.loss,
                            shape_.output_activation, last_deltas_, row_scales_, losses_, report_},
        {rows_ / 64, kWideThreads});
    launch_chains(std::span(gemms_).subspan(shape_.layers()));
    for (int layer = 0; layer < shape_.layers() && sums_gradients(); ++layer) {
      if (layer > 0) sum_gradient(layer, false, partials);
      if (shape_.reads_inputs(layer)) sum_gradient(layer, true, partials);
    }
  }

 private:
  static constexpr i64 kAlignment = 256;

  struct Gemm {
    ChainRun run;
    ChainStep step;
    int column_tiles = 1;
    WeightsToPack weights;
    bool accumulates = false;

    bool starts_chain() const { return run.held == 0; }
  };

  bool sums_gradients() const { return !pass_.partials.empty(); }
  bool needs_outputs() const {
    return !backward_ || last() == 0 || pass_.loss != nn::Loss::external ||
           shape_.output_activation != nn::Activation::none;
  }
  int last() const { return shape_.hidden_layers; }

  template <class T = u8>
  T* take(i64 count) {
    const std::uintptr_t start = next_;
    next_ += round_up(count * i64{sizeof(T)}, kAlignment);
    return reinterpret_cast<T*>(start);
  }
  TiledArray take_tiles(int units) {
    const int columns = mlp_.kernels_.tiles(units).padded();
    return {take(rows_ * columns * 2), columns};
  }

  // The arrays that the weights' gradients read.
  TiledArray activations(int layer) const { return gemms_[layer].step.result; }
  TiledArray deltas(int layer) const {
    return layer == last() ? last_deltas_ : gemms_[2 * last() - layer].step.result;
  }

  void lay_out() {
    gemms_.clear();
    spares_[0] = spares_[1] = nullptr;
    report_ = take<RangeReport>(1);
    inputs_ = take_tiles(shape_.inputs);
    for (int layer = 0; layer <= last(); ++layer) add_forward(layer);
    if (!backward_) return;
    sums_ =
        Matrix::row_major(take<float>(rows_ * shape_.outputs), pass_.input.rows, shape_.outputs);
    last_deltas_ = take_tiles(shape_.outputs);
    row_scales_ = mlp_.may_stray() ? take<float>(rows_) : nullptr;
    losses_ = take<float>(rows_ / 64);
    for (int layer = last(); layer > 0; --layer) add_backward(layer);
    for (int layer = 0; layer <= last() && pass_.input_gradient.data != nullptr; ++layer) {
      if (shape_.reads_inputs(layer)) add_input_gradient(layer);
    }
  }

  // Adds a GEMM whose left operand is `source`, if given, and otherwise the last GEMM's result.
  Gemm& add(ChainRun run, WeightsToPack weights, std::optional<TiledArray> source) {
    const bool stores = run.epilogue == Epilogue::store;
    const ColumnTiles tiles = mlp_.kernels_.tiles(weights.units, stores ? 16 : kChunk);
    const bool chained = !source && tiles.count == 1 && gemms_.back().column_tiles == 1 &&
                         chain_length_ < ChainArguments::kMostSteps;
    if (!chained && !source) source = stored_result();
    chain_length_ = chained ? chain_length_ + 1 : 1;
    run.held = chained ? gemms_.back().run.columns : 0;
    run.columns = weights.tile = tiles.columns;
    weights.padded_units = tiles.padded();
    for (int part = 0; part < 2; ++part) {
      weights.padded_columns[part] = mlp_.kernels_.tiles(weights.columns[part]).padded();
    }
    weights.packed = take(weights.bytes());
    const ChainStep step{.held = run.held,
                         .columns = run.columns,
                         .streamed = {source.value_or(TiledArray{}),
                                      weights.columns[1] > 0 ? inputs_ : TiledArray{}},
                         .weights = weights.packed + weights.bias_bytes(),
                         .biases = reinterpret_cast<const float*>(weights.packed)};
    return gemms_.emplace_back(Gemm{run, step, tiles.count, weights});
  }

  // Results that only pass from one launch to the next take turns in two arrays.
  TiledArray stored_result() {
    Gemm& gemm = gemms_.back();
    if (gemm.step.result.data == nullptr) {
      std::swap(spares_[0], spares_[1]);
      if (spares_[0] == nullptr) spares_[0] = take(rows_ * 2 * widest_padded());
      gemm.step.result = {spares_[0], gemm.weights.padded_units};
    }
    return gemm.step.result;
  }

  int widest_padded() const {
    int widest = 0;
    for (int layer = 0; layer < last(); ++layer) {
      widest = std::max(widest, mlp_.kernels_.tiles(shape_.units(layer)).padded());
    }
    return widest;
  }

  void add_forward(int layer) {
    const float* parameters = pass_.parameters.data();
    const bool skips = layer > 0 && shape_.reads_inputs(layer);
    ChainRun run{.activation = shape_.activation, .biases = shape_.biases};
    if (layer == last()) {
      run.epilogue = Epilogue::store;
      run.activation = backward_ ? nn::Activation::none : shape_.output_activation;
      run.stored = backward_ ? DType::float32 : pass_.output.dtype;
    }
    Gemm& gemm = add(run,
                     {.source = parameters + shape_.weight_offset(layer),
                      .biases = shape_.biases ? parameters + shape_.bias_offset(layer) : nullptr,
                      .unit_stride = shape_.fan_in(layer),
                      .column_stride = 1,
                      .units = shape_.units(layer),
                      .columns = {layer == 0 ? shape_.inputs : shape_.units_below(layer),
                                  skips ? shape_.inputs : 0}},
                     layer == 0 ? std::optional(inputs_) : std::nullopt);
    if (layer == last() || !backward_) return;
    constexpr int kSignBytes = 32;  // For each row of a tile.
    const bool signs = shape_.activation == nn::Activation::relu;
    gemm.step.slopes =
        take(rows_ * gemm.column_tiles * (signs ? kSignBytes : 2 * gemm.run.columns));
    if (sums_gradients()) gemm.step.result = take_tiles(shape_.units(layer));
  }

  WeightsToPack transposed(int layer, int first_column, int columns) const {
    return {.source = pass_.parameters.data() + shape_.weight_offset(layer) + first_column,
            .unit_stride = 1,
            .column_stride = shape_.fan_in(layer),
            .units = columns,
            .columns = {shape_.units(layer), 0}};
  }

  // From the layer's deltas to those of the layer below.
  void add_backward(int layer) {
    Gemm& gemm = add({.epilogue = Epilogue::apply_slopes, .activation = shape_.activation},
                     transposed(layer, 0, shape_.units_below(layer)),
                     layer == last() ? std::optional(last_deltas_) : std::nullopt);
    gemm.step.slopes = gemms_[layer - 1].step.slopes;
    if (sums_gradients() || (layer > 1 && shape_.reads_inputs(layer - 1))) {
      gemm.step.result = take_tiles(shape_.units_below(layer));
    }
  }

  void add_input_gradient(int layer) {
    const bool follows = layer == 0 && last() > 0;
    add({.epilogue = Epilogue::store, .stored = pass_.input_gradient.dtype},
        transposed(layer, shape_.units_below(layer), shape_.inputs),
        follows ? std::nullopt : std::optional(deltas(layer)))
        .accumulates = layer > 0;
  }

  void pack_weights() const {
    constexpr int kBlocksEach = 64;
    PackWeightsArguments arguments{.report = report_};
    for (const Gemm& gemm : gemms_) {
      arguments.matrices[arguments.count++] = gemm.weights;
      if (arguments.count < PackWeightsArguments::kMostMatrices && &gemm != &gemms_.back())
        continue;
      queue_.launch(mlp_.pack_weights_, arguments, {arguments.count * kBlocksEach, kWideThreads});
      arguments.count = 0;
    }
  }

  void launch_chains(std::span<const Gemm> gemms) const {
    for (auto first = gemms.begin(); first != gemms.end();) {
      const auto end = std::ranges::find_if(first + 1, gemms.end(), &Gemm::starts_chain);
      launch_chain({first, end}, gemms.data() == gemms_.data());
      first = end;
    }
  }

  void launch_chain(std::span<const Gemm> gemms, bool forward) const {
    ChainArguments arguments{
        .column_tiles = gemms.front().column_tiles,
        .tasks = static_cast<int>(rows_ / kWideRows * gemms.front().column_tiles),
        .report = report_,
        .output = backward_ ? sums_ : pass_.output,
        .accumulate = gemms.back().accumulates};
    if (!forward) {
      arguments.output = pass_.input_gradient;
      arguments.factor = pass_.input_gradient_scale * pass_.map.scale;
      arguments.row_scales = row_scales_;
    }
    const auto fields = [](const ChainRun& run) {
      return std::array{run.held,
                        run.columns,
                        static_cast<int>(run.epilogue),
                        static_cast<int>(run.activation),
                        int{run.biases},
                        static_cast<int>(run.stored)};
    };
    std::vector<ChainRun> runs;
    std::vector<int> key;
    for (const Gemm& gemm : gemms) {
      if (!runs.empty() && fields(runs.back()) == fields(gemm.run)) {
        arguments.steps[arguments.count - 1].ends_run = false;
      } else {
        runs.push_back(gemm.run);
        std::ranges::copy(fields(gemm.run), std::back_inserter(key));
      }
      arguments.steps[arguments.count++] = gemm.step;
    }
    const Kernel* kernel =
        mlp_.chains_.get(key, [&] { return &shared_kernel(mlp_.kernels_.chain(runs)); });
    queue_.launch(*kernel, arguments,
                  {std::min(arguments.tasks, mlp_.gpu_.multiprocessors), kWideThreads,
                   mlp_.kernels_.shared_bytes(widest_run(runs))});
  }

  void sum_gradient(int layer, bool of_inputs, int partials) const {
    float* const partial = pass_.partials.data();
    const int below = shape_.units_below(layer);
    const bool first_part = layer == 0 || !of_inputs;
    const WeightGradientArguments arguments{
        .deltas = deltas(layer),
        .inputs = of_inputs ? inputs_ : activations(layer - 1),
        .row_tiles = static_cast<int>(rows_ / 64),
        .row_scales = row_scales_,
        .report = report_,
        .partials = partials,
        .partial_stride = shape_.partial_stride(),
        .gradient = Matrix::row_major(partial + shape_.weight_offset(layer), shape_.fan_out(layer),
                                      shape_.fan_in(layer))
                        .column_range(of_inputs ? below : 0, of_inputs ? shape_.inputs : below),
        .biases = shape_.biases && first_part ? partial + shape_.bias_offset(layer) : nullptr,
        .loss = layer == 0 ? partial + shape_.parameter_count() : nullptr,
        .losses = {losses_, rows_ / 64}};
    // The narrowest tile whose blocks all run at once, or else the widest.
    const int padded = arguments.inputs.columns;
    const auto blocks = [&](int tile) {
      return i64{partials} * ceil_div(arguments.deltas.columns, kWideRows) * (padded / tile);
    };
    int columns = 0;
    for (int tile = mlp_.kernels_.widest_tile(); tile > 0; tile -= kChunk) {
      if (padded % tile != 0) continue;
      if (columns == 0 || blocks(tile) <= mlp_.gpu_.multiprocessors) columns = tile;
    }
    const Kernel* kernel = mlp_.gradients_.get(
        columns, [&] { return &shared_kernel(mlp_.kernels_.gradient(columns)); });
    queue_.launch(*kernel, arguments,
                  {blocks(columns), kWideThreads, mlp_.kernels_.shared_bytes(columns)});
  }

  WideMlp& mlp_;
  const nn::MlpShape& shape_;
  const nn::MlpPass& pass_;
  const Queue& queue_;
  bool backward_;
  i64 rows_;  // Padded.

  std::uintptr_t next_ = kAlignment;  // Not zero, since a null array is an absent one.
  std::vector<Gemm> gemms_;           // Forward, backward, then for the inputs' gradient.
  int chain_length_ = 0;
  u8* spares_[2] = {};
  RangeReport* report_ = nullptr;
  TiledArray inputs_;
  Matrix sums_;
  TiledArray last_deltas_;
  float* row_scales_ = nullptr;
  float* losses_ = nullptr;
};

// Narrower layers keep their weights and gradients on the chip, unless there are too many or they
// have skip connections. For the narrowest of those, the kernel over jets is as fast as this.
bool WideMlp::suits(const Gpu& gpu, const nn::MlpShape& shape) {
  if (gpu.matrix_unit() == MatrixUnit::none || shape.precision == DType::float32) return false;
  if (shape.precision == DType::float16 && !JetLauncher(gpu, shape).serves({}, nn::Loss::l2)) {
    return false;
  }
  const int width = shape.hidden_layers > 0 ? shape.width : 0;
  return width > 128 || std::max(shape.inputs, shape.outputs) > 256 ||
         (width > 64 && !has_resident_kernel(shape));
}

WideMlp::WideMlp(const Gpu& gpu, const nn::MlpShape& shape)
    : gpu_(gpu),
      shape_(shape),
      kernels_(gpu, shape.precision),
      pack_weights_(shared_kernel(kernels_.pack("Weights"))),
      pack_inputs_(shared_kernel(kernels_.pack("Inputs"))),
      pack_deltas_(shared_kernel(kernels_.pack("Deltas"))),
      redo_(gpu, shape) {}

bool WideMlp::forward(nn::Workspace& workspace, const nn::MlpPass& pass) {
  const Pass launches(*this, workspace, pass);
  launches.forward();
  if (may_stray()) redo_.redo(workspace, pass, launches.strayed(), 0);
  return true;
}

std::optional<nn::Partials> WideMlp::backward(nn::Workspace& workspace, nn::MlpPass pass,
                                              bool sum_gradients) {
  if (may_stray() && !redo_.serves({}, pass.loss)) return std::nullopt;
  const int count = sum_gradients ? partial_count(pass.input.rows) : 0;
  pass.partials = workspace.take<float>(count * shape_.partial_stride());
  const Pass launches(*this, workspace, pass);
  launches.forward();
  launches.backward(count);
  if (may_stray()) redo_.redo(workspace, pass, launches.strayed(), count);
  return nn::Partials{pass.partials, count};
}

// As many as give each multiprocessor one tile of the largest matrix.
int WideMlp::partial_count(i64 rows) const {
  constexpr i64 kRowsWorthAPartial = 512;
  int tiles = 1;
  for (int layer = 0; layer < shape_.layers(); ++layer) {
    const int columns = layer == 0 ? shape_.inputs : shape_.units_below(layer);
    tiles = std::max(tiles, ceil_div(kernels_.tiles(shape_.units(layer)).padded(), kWideRows) *
                                kernels_.tiles(columns).count);
  }
  const i64 most = std::max(gpu_.multiprocessors / tiles, 1);
  return static_cast<int>(std::min(most, ceil_div(rows, kRowsWorthAPartial)));
}

}  // namespace smalt::cuda
