#include "backends/cuda/mlp/jets/launcher.hpp"

#include <algorithm>
#include <utility>

namespace smalt::cuda {

// Any pass fits if that which sums the gradient does.
bool JetLauncher::fits(nn::JetForm form, nn::Loss loss) const {
  return fits_.get({form.components(), loss}, [&] {
    const JetPlan plan{
        .shape = shape_, .form = form, .backward = true, .loss = loss, .sums_gradient = true};
    return with_tile(gpu_, plan).has_value();
  });
}

void JetLauncher::forward(nn::Workspace& workspace, const nn::JetPass& pass) {
  const Planned planned = plan_for(pass, {});
  launch(workspace, planned, {pass}, blocks_each(planned, pass));
}

nn::Partials JetLauncher::backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients) {
  const Planned planned = plan_for(pass, {.backward = true, .sums_gradient = sum_gradients});
  const int count = blocks_each(planned, pass);
  if (sum_gradients) pass.partials = workspace.take<float>(count * pass.partial_stride());
  launch(workspace, planned, {pass}, count);
  return {pass.partials, count};
}

// Each block needs a partial sum to itself. If the pass has too few, the blocks get others.
void JetLauncher::redo(nn::Workspace& workspace, JetArguments arguments, bool backward,
                       int partials) {
  constexpr int kSlowdownWorthALaunch = 4;
  nn::JetPass& pass = arguments.pass;
  const Planned planned =
      plan_for(pass, {.backward = backward, .sums_gradient = partials > 0, .redoes = true});
  const int blocks = blocks_each(planned, pass);
  const int others = std::min(blocks, gpu_.multiprocessors);
  if (partials == 0 || others < kSlowdownWorthALaunch * partials) {
    return launch(workspace, planned, arguments, partials > 0 ? partials : blocks);
  }
  const i64 stride = pass.partial_stride();
  const View<float> given = std::exchange(pass.partials, workspace.take<float>(others * stride));
  launch(workspace, planned, arguments, others);
  workspace.queue().launch(ReplacePartials{arguments.strayed, pass.partials, given, stride},
                           {gpu_.multiprocessors});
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
                request.backward, pass.loss, request.sums_gradient, request.redoes);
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
  if (planned.plan.sums_gradient) {
    blocks = std::min(blocks, kMostPartialFloats / pass.partial_stride());
  }
  return static_cast<int>(std::max<i64>(blocks, 1));
}

void JetLauncher::launch(nn::Workspace& workspace, const Planned& planned, JetArguments arguments,
                         int blocks_each) {
  const auto& [kernel, plan, totals] = planned;
  const nn::JetPass& pass = arguments.pass;
  const i64 blocks = i64{blocks_each} * pass.members;
  const int threads = kernel->source().group_size;
  arguments.partial_stride = pass.partials.size() / blocks_each;
  if (is_single_layer(plan)) return workspace.queue().launch(*kernel, arguments, {blocks, threads});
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
  if (!plan.redoes) workspace.launch_items(arguments.weights, packed_floats);
  workspace.queue().launch(*kernel, arguments, {blocks, threads, plan.shared_bytes()});
}

}  // namespace smalt::cuda
