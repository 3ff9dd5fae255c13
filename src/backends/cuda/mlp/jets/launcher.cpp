#include "backends/cuda/mlp/jets/launcher.hpp"

#include <algorithm>

#include "kernels/nn/elementwise.hpp"
#include "linalg/gemm.hpp"

namespace smalt::cuda {
namespace {

nn::JetPass rows_of(nn::JetPass pass, i64 first, i64 count) {
  for (nn::Components* array : {&pass.input, &pass.output, &pass.input_gradient}) {
    for (Matrix& matrix : array->of) {
      if (matrix.data != nullptr) matrix = matrix.row_range(first, count);
    }
  }
  return pass;
}

}  // namespace

// Any pass fits if that which sums the gradient does.
bool JetLauncher::serves(nn::JetForm form, nn::Loss loss) {
  return with_tile(
             gpu_,
             {.shape = shape_, .form = form, .backward = true, .loss = loss, .sums_gradient = true})
      .has_value();
}

void JetLauncher::forward(nn::Workspace& workspace, const nn::JetPass& pass) {
  const Planned planned = plan_for(pass, {});
  launch(workspace, planned, {pass}, blocks_each(planned, pass));
}

nn::Partials JetLauncher::backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients) {
  if (sum_gradients && should_export(pass)) return backward_by_gemms(workspace, pass);
  const Planned planned = plan_for(pass, {.backward = true, .sums_gradient = sum_gradients});
  const int count = blocks_each(planned, pass);
  if (sum_gradients) pass.partials = workspace.take<float>(count * pass.partial_stride());
  launch(workspace, planned, {pass}, count);
  return {pass.partials, count};
}

void JetLauncher::redo(nn::Workspace& workspace, const nn::MlpPass& pass, View<const u32> strayed,
                       int partials) {
  const bool backward = pass.target.data != nullptr;
  const nn::JetPass jets{.input = {{pass.input}},
                         .map = pass.map,
                         .parameters = pass.parameters,
                         .output = {{backward ? pass.target : pass.output}},
                         .loss = pass.loss,
                         .input_gradient = {{pass.input_gradient}},
                         .input_gradient_scale = pass.input_gradient_scale,
                         .partials = pass.partials};
  const Planned planned =
      plan_for(jets, {.backward = backward, .sums_gradient = partials > 0, .redoes = true});
  launch(workspace, planned, {.pass = jets, .strayed = strayed, .overflow = pass.overflow},
         partials > 0 ? partials : blocks_each(planned, jets));
}

// Each tile adds to the whole of its block's partial sum, which is quick only while all of those
// stay in the L2 cache.
bool JetLauncher::should_export(const nn::JetPass& pass) const {
  constexpr int kWidestInBlocks = 128;
  return pass.members == 1 && shape_.hidden_layers > 1 && shape_.width > kWidestInBlocks;
}

nn::Partials JetLauncher::backward_by_gemms(nn::Workspace& workspace, const nn::JetPass& pass) {
  constexpr i64 kMostExportedFloats = 256 << 20;
  constexpr int kGemmTile = 128;
  constexpr i64 kLinesWorthAPartial = 256;
  const Planned planned =
      plan_for(pass, {.backward = true, .sums_gradient = true, .exports = true});
  const JetPlan& plan = planned.plan;
  const i64 rows = pass.rows_each();
  const i64 tiles = ceil_div(rows, plan.tile_rows());
  const i64 tile_floats = i64{plan.tile_lines()} * plan.exported_columns();
  const i64 chunk = ceil_div(tiles, ceil_div(tiles * tile_floats, kMostExportedFloats));
  const int side = ceil_div(shape_.width, kGemmTile);
  const i64 count = std::min<i64>(std::max(2 * gpu_.multiprocessors / (side * side), 1),
                                  ceil_div(chunk * plan.tile_lines(), kLinesWorthAPartial));
  const nn::Partials partials{workspace.zeros<float>(count * pass.partial_stride()),
                              static_cast<int>(count)};
  float* const exported = workspace.take<float>(chunk * tile_floats).data();
  const Matrix one = workspace.matrix(1, 1);
  workspace.launch_items(nn::MapColumns{.to = one, .pad = 1}, 1);

  for (i64 tile = 0; tile < tiles; tile += chunk) {
    const i64 first = tile * plan.tile_rows();
    nn::JetPass part = rows_of(pass, first, std::min(chunk * plan.tile_rows(), rows - first));
    const int blocks = blocks_each(planned, part);
    const i64 summed = shape_.parameter_count() + 1 - plan.first_summed();
    nn::Workspace memory = workspace.nested();
    part.partials = memory.take<float>(blocks * summed);
    launch(memory, planned, {.pass = part, .exported = exported}, blocks);
    const i64 lines = std::min(chunk, tiles - tile) * plan.tile_lines();
    add_exported(workspace.queue(), plan,
                 Matrix::row_major(exported, lines, plan.exported_columns()), partials);
    linalg::multiply(
        workspace.queue(),
        {.left = {one.data, 1, blocks, 0, 0},
         .right = Matrix::row_major(part.partials.data(), blocks, summed),
         .result = Matrix::row_major(partials.values.data() + plan.first_summed(), 1, summed),
         .accumulate = true,
         .infinities_matter = false},
        DType::float32);
  }
  return partials;
}

void JetLauncher::add_exported(const Queue& queue, const JetPlan& plan, const Matrix& exported,
                               const nn::Partials& partials) const {
  LayerOffsets at{.exported = plan.inputs()};
  for (int layer = 0; layer <= plan.last(); at.add(plan.sizes(layer++), 1)) {
    const Matrix gradient = Matrix::row_major(partials.values.data() + at.weights,
                                              shape_.units(layer), shape_.fan_in(layer));
    const auto add = [&](int from, int to, int columns) {
      linalg::multiply(queue,
                       {.left = exported.column_range(at.exported, gradient.rows).transposed(),
                        .right = exported.column_range(from, columns),
                        .result = gradient.column_range(to, columns),
                        .accumulate = true,
                        .splits = partials.count,
                        .split_stride = shape_.partial_stride(),
                        .infinities_matter = false},
                       shape_.precision);
    };
    if (layer > 0) add(at.exported + plan.out(layer), 0, shape_.units_below(layer));
    if (shape_.reads_inputs(layer)) add(0, shape_.units_below(layer), shape_.inputs);
  }
}

JetLauncher::Planned JetLauncher::plan_for(const nn::JetPass& pass, JetPlan request) {
  request.shape = shape_;
  request.form = pass.form;
  request.input = ComponentTypes::of(pass.input);
  request.output = ComponentTypes::of(pass.output);
  request.loss = pass.loss;
  request.input_gradient = ComponentTypes::of(pass.input_gradient);
  const Key key(pass.form.firsts, pass.form.seconds, pass.form.mixed, request.input.columns,
                request.input.codes, request.output.codes, request.input_gradient.codes,
                request.backward, pass.loss, request.sums_gradient, request.redoes,
                request.exports);
  return plans_.get(key, [&] {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): serves() has held.
    const JetPlan plan = with_tile(gpu_, request).value();
    return Planned{&shared_kernel(jet_source(gpu_, plan)), plan, plan.totals()};
  });
}

// As many as run at once, unless their partial sums would take too much memory.
int JetLauncher::blocks_each(const Planned& planned, const nn::JetPass& pass) const {
  constexpr i64 kMostPartialFloats = 128 << 20;
  const i64 resident = i64{gpu_.multiprocessors} * planned.kernel->source().groups_per_unit;
  i64 blocks =
      std::min(resident / pass.members, ceil_div(pass.rows_each(), planned.plan.tile_rows()));
  if (planned.plan.sums_gradient && !planned.plan.exports) {
    blocks = std::min(blocks, kMostPartialFloats / pass.partial_stride());
  }
  return static_cast<int>(std::max<i64>(blocks, 1));
}

void JetLauncher::launch(nn::Workspace& workspace, const Planned& planned, JetArguments arguments,
                         int blocks_each) {
  const auto& [kernel, plan, totals] = planned;
  const nn::JetPass& pass = arguments.pass;
  const i64 blocks = i64{blocks_each} * pass.members;
  const i64 packed_floats = i64{totals.packed} * pass.members;
  const i64 first_sum = round_up(packed_floats, 32);  // Whole lines of the cache.
  const View<float> memory =
      workspace.take<float>(first_sum + blocks * (totals.sums - plan.kept_on_chip));
  arguments.weights = {.plan = plan,
                       .floats_each = totals.packed,
                       .parameters_each = static_cast<int>(pass.parameters.size() / pass.members),
                       .first_bias = totals.weights,
                       .parameters = pass.parameters,
                       .packed = memory.slice(0, packed_floats)};
  arguments.sums = memory.data() + first_sum;
  arguments.partial_stride = pass.partials.size() / blocks_each;
  if (!plan.redoes) workspace.launch_items(arguments.weights, packed_floats);
  workspace.queue().launch(*kernel, arguments,
                           {blocks, kernel->source().group_size, plan.shared_bytes()});
}

}  // namespace smalt::cuda
