#include "backends/cuda/mlp/wide/launcher.hpp"

#include <algorithm>
#include <limits>

#include "backends/cuda/mlp/planner.hpp"

namespace smalt::cuda {

// Narrower layers keep their weights and gradients on the chip, unless there are too many or they
// have skip connections. The kernel over jets is as fast as this for the narrowest of those, and
// faster for derivatives and float32 until there are GEMMs between wide layers.
bool WideMlp::serves(nn::JetForm form) const {
  const nn::MlpShape& shape = plan_.shape;
  const int width = shape.hidden_layers > 0 ? shape.width : 0;
  if (shape.precision != DType::float32 && form.components() == 1) {
    return width > 128 || std::max(shape.inputs, shape.outputs) > 256 ||
           (width > 64 && !has_resident_kernel(shape));
  }
  // Its blocks' partial sums outgrow the L2 cache sooner in a deep model.
  const bool deep = shape.precision != DType::float32 && width > 96 && shape.hidden_layers > 6;
  return deep || (width > 128 && shape.hidden_layers > 1) || !jets_.fits(form);
}

WideMlp::WideMlp(const Gpu& gpu, const nn::MlpShape& shape, i64 memory_bytes)
    : plan_(gpu, shape), memory_bytes_(memory_bytes), jets_(gpu, shape) {
  if (shape.precision != DType::float16) return;
  nn::MlpShape wider = shape;
  wider.precision = DType::float32;
  in_float32_.emplace(gpu, wider);
}

i64 WideMlp::most_rows(int components) const {
  constexpr i64 kShareOfMemory = 8;
  const bool doubled = in_float32_ && !jets_.fits({components - 1});
  const i64 row_bytes = (doubled ? *in_float32_ : plan_).layout.row_bytes(components);
  return std::max<i64>(memory_bytes_ / kShareOfMemory / row_bytes / kWideRows, 1) * kWideRows;
}

// Reading a lone hidden layer's results takes as long as making them again in registers.
i64 WideMlp::tape_bytes(i64 rows, int segment) const {
  if (plan_.shape.hidden_layers < (plan_.layout.is_one_chain() ? 2 : 1)) return 0;
  BlockParts measure;
  SweepArrays arrays;
  plan_.layout.take_segment(measure, round_up(rows, kWideRows), segment, false, arrays);
  return measure.used();
}

void WideMlp::forward(nn::Workspace& workspace, const nn::JetPass& pass, Tape tape) {
  run(workspace, pass, {.tape = tape});
}

nn::Partials WideMlp::backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients,
                               Tape tape) {
  const int count = sum_gradients ? partial_count(pass) : 0;
  pass.partials = workspace.take<float>(count * pass.partial_stride());
  run(workspace, pass, {.backward = true, .partials = count, .tape = tape});
  return {pass.partials, count};
}

void WideMlp::run(nn::Workspace& workspace, const nn::JetPass& pass, WidePass::Options options) {
  std::optional<nn::Workspace> memory = workspace.nested();
  WidePass launches(plan_, *memory, pass, options);
  launches.launch();
  if (!in_float32_) return;
  if (jets_.fits(pass.form, pass.loss)) {
    return jets_.redo(*memory, {.pass = pass, .strayed = {&launches.report()->strayed, 1}},
                      options.backward, options.partials);
  }
  // Of the first pass's memory, the second needs just the report.
  const View<RangeReport> report = workspace.take<RangeReport>(1);
  workspace.queue().copy(report.data(), launches.report(), sizeof(RangeReport));
  memory.reset();
  options.tape = {};
  options.redo = {report.data()};
  WidePass(*in_float32_, workspace, pass, options).launch();
}

// More partial sums fill the last wave of blocks better, but each must be written and read again.
int WideMlp::partial_count(const nn::JetPass& pass) const {
  // In the time that a block takes for 64 rows in 16 bits.
  constexpr double kToStartAndStore = 6;
  constexpr double kToSum = 8;
  const int tiles = plan_.layout.gradient_tiles();
  const int resident = plan_.gpu.multiprocessors;
  const i64 row_tiles = ceil_div(pass.rows_each(), 64);
  const double whole =
      static_cast<double>(row_tiles * pass.form.components() * limbs_of(plan_.shape.precision));
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (int count = 1; count <= std::min<i64>(3 * ceil_div(resident, tiles), row_tiles); ++count) {
    const double cost = ceil_div(tiles * count, resident) * (whole / count + kToStartAndStore) +
                        kToSum * tiles * count / resident;
    if (cost < least) std::tie(best, least) = std::pair(count, cost);
  }
  return best;
}

}  // namespace smalt::cuda
