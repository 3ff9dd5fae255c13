#include "backends/cuda/mlp/wide/pass.hpp"

#include <algorithm>
#include <utility>

#include "backends/cuda/mlp/wide/output_jets.cuh"

namespace smalt::cuda {
namespace {

auto fields_of(const ChainRun& run) {
  const auto& [held, columns, epilogue, activation, biases, derivatives, stored] = run;
  return std::array{
      held,        columns,     static_cast<int>(epilogue), static_cast<int>(activation),
      int{biases}, derivatives, static_cast<int>(stored)};
}

}  // namespace

WidePlan::WidePlan(const Gpu& target, const nn::MlpShape& mlp)
    : gpu(target),
      shape(mlp),
      kernels(gpu, shape.precision),
      layout(shape, kernels),
      pack_weights(shared_kernel(kernels.pack("Weights"))),
      pack_inputs(shared_kernel(kernels.pack("Inputs"))),
      pack_seeds(shared_kernel(kernels.pack("Seeds"))),
      pack_scales(shared_kernel(kernels.pack("Scales"))),
      gradient(shared_kernel(kernels.gradient(layout.gradient_columns()))) {}

const Kernel& WidePlan::chain(std::span<const ChainRun> runs) {
  std::vector<int> key;
  for (const ChainRun& run : runs) std::ranges::copy(fields_of(run), std::back_inserter(key));
  return *chains_.get(key, [&] { return &shared_kernel(kernels.chain(runs)); });
}

WidePass::WidePass(WidePlan& plan, nn::Workspace& workspace, const nn::JetPass& pass,
                   const Options& options)
    : plan_(plan),
      shape_(plan.shape),
      layout_(plan.layout),
      workspace_(workspace),
      pass_(pass),
      options_(options),
      components_(pass.form.components()),
      rows_(round_up(pass.rows_each(), kWideRows)) {
  // A caller's allocator may be slow, so the arrays are measured first, and then share one block.
  BlockParts measure;
  lay_out(measure);
  BlockParts memory(workspace.take<u8>(measure.used()).data());
  lay_out(memory);
}

void WidePass::lay_out(BlockParts& memory) {
  const bool backward = options_.backward;
  const int derivatives = pass_.form.order() + int{backward};
  arrays_ = {};
  for (int segment = 0; segment < std::ssize(options_.tape); ++segment) {
    const bool done = segment < derivatives;
    BlockParts taped(options_.tape[segment].data());
    layout_.take_segment(taped, rows_, segment, done, arrays_);
    if (done) earlier_report_ = std::exchange(arrays_.report, nullptr);
  }
  if (arrays_.report == nullptr) arrays_.report = memory.take<RangeReport>(1);
  if (arrays_.weights == nullptr) arrays_.weights = layout_.take_weights(memory, backward);
  if (options_.tape.empty() ||
      (layout_.is_curved() && derivatives > WideLayout::kTapedDerivatives)) {
    arrays_.derivatives = layout_.take_derivatives(memory, rows_, derivatives);
    arrays_.sweeps[forward_sweep(0)] = {};
  }

  bool needs_spares = false;
  const auto take = [&](int index, const WideLayout::SweepNeeds& needs) {
    Sweep& sweep = arrays_.sweeps[index];
    if (sweep.seeds.data != nullptr) return;
    sweep = layout_.take_sweep(memory, rows_, index == forward_sweep(0), needs);
    needs_spares |= !needs.operands && !layout_.is_one_chain();
  };
  const bool sums = options_.partials > 0;
  // The values' own output activation is fused into the last GEMM, or into the loss.
  const bool last_sums =
      pass_.loss != nn::Loss::external || (activates_outputs() && (backward || components_ > 1));
  for (int c = 0; c < components_; ++c) {
    const bool in_terms = c > 0 && (backward || (pass_.form.seconds > 0 && c <= pass_.form.firsts));
    take(forward_sweep(c), {.operands = sums, .sums = in_terms, .last_sums = last_sums});
    if (!backward) continue;
    take(backward_sweep(pass_.form, c),
         {.backward = true,
          .operands = sums || (shape_.skips != 0 && pass_.input_gradient.has(c)),
          .sums = c > 0});
    if (components_ > 1 && last_sums) {
      last_deltas_.of[c] = Matrix::row_major(memory.take<float>(rows_ * shape_.outputs),
                                             pass_.rows_each(), shape_.outputs);
    }
  }
  for (u8*& spare : spares_) spare = needs_spares ? layout_.take_spare(memory, rows_) : nullptr;
  if (sums && components_ > 1 && shape_.precision == DType::float16) {
    scale_products_ = memory.take<float>(components_ * rows_);
  }
}

// A hidden layer's results. The layer past those at either end stands for the seeds.
TiledArray WidePass::operands(const Sweep& sweep, int layer) const {
  if (layer < 0 || layer == last()) return sweep.seeds;
  const WideLayout::Layer& own = layout_.layer(layer);
  if (sweep.operands == nullptr) return {spares_[layer % 2], own.columns};
  return {sweep.operands + own.first_column * rows_ * operand_bytes(shape_.precision), own.columns};
}

Matrix WidePass::last_sums(const Sweep& sweep) const {
  return Matrix::row_major(sweep.last_sums, pass_.rows_each(), shape_.outputs);
}

// These are the terms of nn::push_forward() and nn::pull_back() that have more than a slope.
CrossTerms WidePass::cross_terms(int component, bool backward) const {
  CrossTerms cross;
  if (!layout_.is_curved()) return cross;
  const nn::JetForm form = pass_.form;
  const auto add = [&](std::initializer_list<int> sweeps, int times = 1) {
    CrossTerms::Term& term = cross.terms[cross.count++];
    term.times = static_cast<u8>(times);
    for (const int index : sweeps) {
      term.sweeps[term.order++] = static_cast<u8>(index);
      cross.sums[index] = arrays_.sweeps[index].sums;
      cross.row_scales[index] = arrays_.sweeps[index].row_scales;
    }
  };
  for (int c = 1; c < components_ && backward && component == 0; ++c) {
    add({backward_sweep(form, c), forward_sweep(c)});
  }
  for (int i = 0; i < form.seconds; ++i) {
    const int second = 1 + form.firsts + i;
    const int one = 1 + i;
    const int other = one + int{form.mixed};
    if (!backward && component == second) {
      add({forward_sweep(one), forward_sweep(other)});
    } else if (backward && component == 0) {
      add({backward_sweep(form, second), forward_sweep(one), forward_sweep(other)});
    } else if (backward && (component == one || component == other)) {
      add({backward_sweep(form, second), forward_sweep(one + other - component)},
          one == other ? 2 : 1);
    }
  }
  return cross;
}

// A sweep's cross terms read only sweeps that come before it here.
void WidePass::launch() {
  pack_weights();
  for (int c = 0; c < components_; ++c) sweep_forward(c);
  const bool has_last_sums = arrays_.sweeps[forward_sweep(0)].last_sums != nullptr;
  if (has_last_sums && (!options_.backward || components_ > 1)) activate_outputs();
  for (int c = components_ - 1; c >= 0 && options_.backward; --c) sweep_backward(c);
  if (options_.partials > 0) sum_gradients();
}

void WidePass::pack_weights() const {
  constexpr int kBlocksEach = 64;
  PackWeightsArguments arguments{options_.redo, pass_.parameters.data(), arrays_.weights,
                                 arrays_.report, earlier_report_};
  const auto flush = [&] {
    workspace_.queue().launch(plan_.pack_weights, arguments,
                              {std::max(arguments.count * kBlocksEach, 1), kWideThreads});
    arguments.count = 0;
  };
  const auto add = [&](const WeightsToPack& weights) {
    if (arguments.count == PackWeightsArguments::kMostMatrices) flush();
    if (weights.units > 0) arguments.matrices[arguments.count++] = weights;
  };
  for (int layer = 0; layer <= last() && earlier_report_ == nullptr; ++layer) {
    add(layout_.layer(layer).forward);
    if (!options_.backward && options_.tape.empty()) continue;
    add(layout_.layer(layer).to_below);
    add(layout_.layer(layer).to_inputs);
  }
  if (arguments.count > 0 || shape_.precision == DType::float16) flush();
}

void WidePass::pack_inputs() const {
  const Matrix& input = pass_.input.of[0];
  const Sweep& sweep = arrays_.sweeps[forward_sweep(0)];
  const nn::TinyInputs tiny =
      nn::tiny_inputs(shape_, input.columns, input.dtype, !pass_.map.is_identity());
  const bool matters = tiny != nn::TinyInputs::together || sweep.operands != nullptr;
  workspace_.queue().launch(
      plan_.pack_inputs,
      PackInputsArguments{options_.redo, input, pass_.map, shape_.inputs,
                          matters ? tiny : nn::TinyInputs::ignored, sweep.seeds, arrays_.report},
      {rows_ / 64, kWideThreads});
}

void WidePass::pack_seeds(int index, PackSeedsArguments arguments) const {
  const Sweep& sweep = arrays_.sweeps[index];
  arguments.redo = options_.redo;
  arguments.result = sweep.seeds;
  arguments.losses = sweep.losses;
  arguments.row_scales = sweep.row_scales;
  arguments.report = arrays_.report;
  workspace_.queue().launch(plan_.pack_seeds, arguments, {rows_ / 64, kWideThreads});
}

void WidePass::sweep_forward(int component) {
  constexpr float kSizeOfTangents = 0x1p3F;  // They grow more often than deltas do.
  const int index = forward_sweep(component);
  const Sweep& sweep = arrays_.sweeps[index];
  if (sweep.done) return;
  ChainArguments arguments{.cross = cross_terms(component, false), .sweep = index};
  ChainRun run{.activation = shape_.activation};
  if (component == 0) {
    pack_inputs();
    run.biases = shape_.biases;
    const auto kept =
        std::ssize(arrays_.derivatives) - std::ranges::count(arrays_.derivatives, nullptr);
    run.derivatives = shape_.activation == nn::Activation::relu ? 0 : static_cast<int>(kept);
  } else {
    pack_seeds(index, {.target = pass_.input.of[component],
                       .factor = pass_.map.scale,
                       .size = kSizeOfTangents,
                       .cross = arguments.cross});
    const bool mixes = arguments.cross.count > 0 || sweep.sums != nullptr;
    run.epilogue = mixes ? Epilogue::mix : Epilogue::apply_slopes;
  }
  for (int layer = 0; layer < last(); ++layer) {
    add_hidden(run, layout_.layer(layer).forward, sweep, layer - 1, layer);
  }

  const bool gives_outputs = !options_.backward && sweep.last_sums == nullptr;
  arguments.output = gives_outputs ? pass_.output.of[component] : last_sums(sweep);
  if (arguments.output.data != nullptr) {
    add({.epilogue = Epilogue::store,
         .activation = gives_outputs ? shape_.output_activation : nn::Activation::none,
         .biases = run.biases,
         .stored = arguments.output.dtype},
        layout_.layer(last()).forward, operands(sweep, last() - 1), last() > 0);
  }
  for (int layer = 1; layer < std::ssize(gemms_); ++layer) {
    if (shape_.reads_inputs(layer)) gemms_[layer].step.streamed[1] = sweep.seeds;
  }
  launch_chains(arguments);
}

void WidePass::activate_outputs() const {
  ActivateOutputJets kernel{options_.redo, pass_.form, shape_.output_activation, options_.backward};
  for (int c = 0; c < components_; ++c) {
    kernel.sums.of[c] = last_sums(arrays_.sweeps[forward_sweep(c)]);
  }
  if (options_.backward) kernel.upstream = pass_.output;
  kernel.result = options_.backward ? last_deltas_ : pass_.output;
  workspace_.launch_items(kernel, pass_.rows_each() * shape_.outputs);
}

void WidePass::sweep_backward(int component) {
  constexpr float kSizeOfDeltas = 0x1p6F;
  const int index = backward_sweep(pass_.form, component);
  const Sweep& sweep = arrays_.sweeps[index];
  ChainArguments arguments{.cross = cross_terms(component, true),
                           .sweep = index,
                           .output = pass_.input_gradient.of[component],
                           .factor = pass_.input_gradient_scale * pass_.map.scale};
  if (!sweep.done) {
    PackSeedsArguments seeds{
        .target = (last_deltas_.has(component) ? last_deltas_ : pass_.output).of[component],
        .size = kSizeOfDeltas,
        .cross = arguments.cross};
    if (components_ == 1) {
      seeds.sums = last_sums(arrays_.sweeps[forward_sweep(0)]);
      seeds.loss = pass_.loss;
      seeds.activation = shape_.output_activation;
      seeds.reports_scale = true;
    }
    pack_seeds(index, seeds);
    const bool mixes = arguments.cross.count > 0 || sweep.sums != nullptr;
    const ChainRun run{.epilogue = mixes ? Epilogue::mix : Epilogue::apply_slopes,
                       .activation = shape_.activation};
    for (int layer = last(); layer > 0; --layer) {
      add_hidden(run, layout_.layer(layer).to_below, sweep, layer, layer - 1);
    }
  }
  for (int layer = 0; layer <= last() && arguments.output.data != nullptr; ++layer) {
    if (!shape_.reads_inputs(layer)) continue;
    add({.epilogue = Epilogue::store, .stored = arguments.output.dtype},
        layout_.layer(layer).to_inputs, operands(sweep, layer), layer == 0 && !gemms_.empty())
        .accumulates = layer > 0;
  }
  launch_chains(arguments);
}

void WidePass::sum_gradients() const {
  const Sweep& of_values = arrays_.sweeps[backward_sweep(pass_.form, 0)];
  WeightGradientArguments arguments{.redo = options_.redo,
                                    .components = components_,
                                    .row_tiles = static_cast<int>(rows_ / 64),
                                    .row_scales = of_values.row_scales,
                                    .report = arrays_.report,
                                    .partial_sums = pass_.partials.data(),
                                    .partials = options_.partials,
                                    .partial_stride = pass_.partial_stride(),
                                    .loss = pass_.parameters.size(),
                                    .losses = {of_values.losses, rows_ / 64}};
  MultiplyScalesArguments scales{.components = components_,
                                 .rows = static_cast<int>(rows_),
                                 .products = scale_products_,
                                 .report = arrays_.report};
  for (int c = 0; c < components_; ++c) {
    const Sweep& deltas = arrays_.sweeps[backward_sweep(pass_.form, c)];
    const Sweep& inputs = arrays_.sweeps[forward_sweep(c)];
    arguments.deltas[c] = deltas.operands;
    arguments.inputs[c] = inputs.operands;
    scales.of_deltas[c] = deltas.row_scales;
    scales.of_inputs[c] = inputs.row_scales;
  }
  if (scale_products_ != nullptr) {
    workspace_.queue().launch(plan_.pack_scales, scales,
                              {ceil_div(rows_, kWideThreads), kWideThreads});
    arguments.row_scales = scale_products_;
  }

  const i64 shared_bytes = plan_.kernels.gradient_ring(layout_.gradient_columns()).shared_bytes;
  for (std::span<const GradientPart> rest = layout_.gradient_parts(); !rest.empty();) {
    const auto parts = rest.first(std::min(rest.size(), std::size(arguments.parts)));
    std::ranges::copy(parts, arguments.parts);
    arguments.tiles = 0;
    for (const GradientPart& part : parts) arguments.tiles += part.tiles;
    workspace_.queue().launch(
        plan_.gradient, arguments,
        {i64{arguments.tiles} * arguments.partials, kWideThreads, shared_bytes});
    rest = rest.subspan(parts.size());
  }
}

// If it `follows`, its source is the last GEMM's result, which stays in registers if it can.
WidePass::Gemm& WidePass::add(ChainRun run, const WeightsToPack& weights, TiledArray source,
                              bool follows) {
  const int tiles = weights.padded_units / weights.tile;
  const bool chained = follows && shape_.precision != DType::float32 && tiles == 1 &&
                       gemms_.back().column_tiles == 1 &&
                       chain_length_ < ChainArguments::kMostSteps;
  if (follows && !chained) gemms_.back().step.result = source;
  chain_length_ = chained ? chain_length_ + 1 : 1;
  run.held = chained ? source.columns : 0;
  run.columns = weights.tile;
  const ChainStep step{.held = run.held,
                       .columns = run.columns,
                       .streamed = {chained ? TiledArray{} : source},
                       .weights = arrays_.weights + weights.packed_matrix(),
                       .biases = reinterpret_cast<const float*>(arrays_.weights + weights.packed)};
  return gemms_.emplace_back(Gemm{run, step, tiles});
}

// From one layer's results to another's.
void WidePass::add_hidden(ChainRun run, const WeightsToPack& weights, const Sweep& sweep, int from,
                          int to) {
  // Only a ReLU's slopes differ in how they are kept, so all other activations share the code.
  if (run.epilogue != Epilogue::activate && run.activation != nn::Activation::relu) {
    run.activation = nn::Activation::none;
  }
  ChainStep& step = add(run, weights, operands(sweep, from), !gemms_.empty()).step;
  step.kept = rows_ * layout_.layer(to).first_kept;
  if (sweep.operands != nullptr) step.result = operands(sweep, to);
}

// Launches the GEMMs that have been added.
void WidePass::launch_chains(ChainArguments& arguments) {
  const Sweep& sweep = arrays_.sweeps[arguments.sweep];
  arguments.redo = options_.redo;
  arguments.report = arrays_.report;
  std::ranges::copy(arrays_.derivatives, arguments.derivatives);
  arguments.row_scales = sweep.row_scales;
  arguments.sums = sweep.sums;
  for (auto first = gemms_.begin(); first != gemms_.end();) {
    const auto end = std::ranges::find_if(first + 1, gemms_.end(), &Gemm::starts_chain);
    std::vector<ChainRun> runs;
    arguments.count = 0;
    for (const Gemm& gemm : std::span(first, end)) {
      if (!runs.empty() && fields_of(runs.back()) == fields_of(gemm.run)) {
        arguments.steps[arguments.count - 1].ends_run = false;
      } else {
        runs.push_back(gemm.run);
      }
      arguments.steps[arguments.count++] = gemm.step;
      arguments.accumulate = gemm.accumulates;
    }
    arguments.column_tiles = first->column_tiles;
    arguments.tasks = static_cast<int>(rows_ / kWideRows * first->column_tiles);
    workspace_.queue().launch(plan_.chain(runs), arguments,
                              {std::min(arguments.tasks, plan_.gpu.multiprocessors), kWideThreads,
                               plan_.kernels.chain_ring(widest_run(runs)).shared_bytes});
    first = end;
  }
  gemms_.clear();
}

}  // namespace smalt::cuda
