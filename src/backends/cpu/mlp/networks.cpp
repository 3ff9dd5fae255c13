// Plans and launches the CPU's fused MLP and grid kernels.
#include <limits>

#include "backends/cpu/grid/blocked.hpp"
#include "backends/cpu/mlp/fused.hpp"
#include "backends/cpu/mlp/parallel_directions.hpp"
#include "backends/cpu/mlp/wide.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cpu {
namespace {

// Plans the fused kernel's launches.
class CpuMlp final : public nn::FusedJets {
 public:
  CpuMlp(Device device, const nn::MlpShape& shape) : device_(device), shape_(shape) {}

  bool fits(nn::JetForm form) const {
    const MlpTask largest{shape_, form, shape_.inputs, true, MatrixUnit::vectors};
    return MlpLayout(largest).scratch_size * i64{sizeof(float)} <= device_.info().scratchpad_bytes;
  }
  bool serves(nn::JetForm form, nn::Loss /*loss*/) override { return fits(form); }

  // Of a plane of the tape, or zero if reading a sum would take about as long as making it again.
  // A narrow network gains only while its tape stays in the last cache, and a small call has too
  // little to gain to repay the caller for keeping one.
  i64 plane_floats(i64 rows) const {
    constexpr double kCyclesWorthKeeping = 1.5;
    constexpr i64 kCachedFloats = 4 << 20;
    constexpr i64 kProductsWorthATape = 1 << 20;
    if (shape_.hidden_layers == 0 || rows * shape_.parameter_count() < kProductsWorthATape)
      return 0;
    const MlpTask task{shape_, {}, shape_.inputs, false, matrix_unit(device_.info())};
    const MlpLayout layout(task);
    double cycles = 0;
    for (const Link& link : layout.links) {
      cycles += 1. * link.outputs * link.inputs * kStripWidth / link.format.products_a_cycle();
    }
    const i64 floats = strips_for(rows) * layout.tape_stride;
    const double worth = kCyclesWorthKeeping * (floats <= kCachedFloats ? 1 : 4);
    return cycles >= worth * layout.tape_stride ? floats : 0;
  }

  void forward(nn::Workspace& workspace, const nn::JetPass& pass) override {
    forward(workspace, pass, {});
  }
  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients) override {
    return backward(workspace, pass, sum_gradients, {});
  }

  void forward(nn::Workspace& workspace, const nn::JetPass& pass, const TapePlanes& tape) const {
    launch(workspace, pass, tape, false, rows_of_a_task(pass));
  }
  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients,
                        const TapePlanes& tape) const {
    const i64 task_rows = sum_gradients ? rows_of_a_partial(pass) : rows_of_a_task(pass);
    const i64 count = ceil_div(pass.rows_each(), task_rows);
    if (sum_gradients) pass.partials = workspace.take<float>(count * pass.partial_stride());
    launch(workspace, pass, tape, true, task_rows);
    return {pass.partials, static_cast<int>(count)};
  }

 private:
  // No row's result depends on its task, so these may suit the threads.
  i64 rows_of_a_task(const nn::JetPass& pass) const {
    constexpr i64 kWorkOfALine = 1 << 9;  // Besides its products.
    constexpr i64 kWorkWorthATask = 1 << 19;
    constexpr i64 kMostWork = 1 << 27;  // Between looks for an interrupt.
    const i64 row_work = (shape_.parameter_count() + kWorkOfALine) * pass.form.components();
    const i64 share = ceil_div(pass.input.of[0].rows, 4 * i64{device_.info().compute_units});
    return round_up(
        clamp(share, ceil_div(kWorkWorthATask, row_work), ceil_div(kMostWork, row_work)), 64);
  }

  // They depend on no thread count, so neither does the gradient. A partial sum costs about as
  // much as a few dozen lines, which a small batch pays so that several threads can share it.
  static i64 rows_of_a_partial(const nn::JetPass& pass) {
    constexpr i64 kFewPartials = 16;
    constexpr i64 kMostPartials = 128;
    constexpr i64 kMostPartialFloats = 16 << 20;
    const int components = pass.form.components();
    const i64 lines = clamp(pass.input.of[0].rows * components / kFewPartials, i64{128}, i64{512});
    const i64 most = clamp(kMostPartialFloats / pass.partial_stride(), i64{1}, kMostPartials);
    return round_up(max(ceil_div(pass.rows_each(), most), lines / components),
                    components > 1 ? 32 : 64);
  }

  void launch(nn::Workspace& workspace, const nn::JetPass& pass, const TapePlanes& tape,
              bool backward, i64 task_rows) const {
    FusedMlp kernel{
        {shape_, pass.form, pass.input.columns(), backward, matrix_unit(device_.info())},
        pass,
        tape,
        task_rows,
        SingleLayer::serves(shape_, pass)};
    const MlpLayout layout(kernel.task);
    const i64 size = layout.packed_size * pass.members;
    kernel.weights = workspace.take<float>(size).data();
    workspace.queue().launch(
        PackWeights{kernel.task, pass.parameters, kernel.weights, pass.members},
        shape_for_items(workspace.device(), size, 2));
    static constinit KernelSlot single_layer;
    workspace.queue().launch(kernel.is_single_layer ? keep_kernel(single_layer, typeid(FusedMlp),
                                                                  nullptr, "single layer")
                                                    : kernel_on<FusedMlp>(layout.unit),
                             kernel, {kernel.tasks(), 1, layout.scratch_size * i64{sizeof(float)}});
  }

  Device device_;
  nn::MlpShape shape_;
};

// One network, which may keep a tape: layer by layer if it is very wide or its parameters vary,
// and otherwise fused.
class CpuStreamedMlp final : public nn::StreamedMlp {
 public:
  CpuStreamedMlp(Device device, const nn::MlpShape& shape)
      : fused_(device, shape),
        shape_(shape),
        is_wide_((shape.width >= kWideUnits && shape.hidden_layers > 1) ||
                 max(shape.inputs, shape.outputs) >= kWideEnd) {}

  bool serves(nn::JetForm form) const override { return is_wide_ || fused_.fits(form); }
  i64 most_rows(int /*components*/) const override { return std::numeric_limits<i64>::max(); }
  i64 tape_bytes(i64 rows, int segment) const override {
    return TapePlanes::bytes(
        is_wide_ ? WidePass::plane_floats(shape_, rows) : fused_.plane_floats(rows), segment);
  }

  void forward(nn::Workspace& workspace, const nn::JetPass& pass, Tape tape) override {
    const TapePlanes planes = TapePlanes::of(tape, pass.form, false);
    is_wide_ ? WidePass(workspace, shape_, pass, planes, false).run()
             : fused_.forward(workspace, pass, planes);
  }
  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients,
                        Tape tape) override {
    TapePlanes planes = TapePlanes::of(tape, pass.form, true);
    if (shape_.hidden_layers > 1) planes.ratios = merge_parallel_directions(workspace, pass);
    if (!is_wide_) return fused_.backward(workspace, pass, sum_gradients, planes);
    return backward_by_layers(workspace, pass, sum_gradients, planes, {});
  }

  bool forward_varying(nn::Workspace& workspace, const nn::JetPass& pass,
                       const nn::ParameterPlanes& parameters) override {
    WidePass(workspace, shape_, pass, {}, false, parameters).run();
    return true;
  }
  std::optional<nn::Partials> backward_varying(nn::Workspace& workspace, const nn::JetPass& pass,
                                               const nn::ParameterPlanes& parameters,
                                               bool sum_gradients) override {
    return backward_by_layers(workspace, pass, sum_gradients, {}, parameters);
  }

 private:
  static constexpr int kWideUnits = 384;
  static constexpr int kWideEnd = 1024;  // Inputs or outputs.

  nn::Partials backward_by_layers(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients,
                                  const TapePlanes& tape,
                                  const nn::ParameterPlanes& varying) const {
    if (sum_gradients && pass.partials.empty()) {
      pass.partials = workspace.take<float>(pass.partial_stride());
    }
    WidePass(workspace, shape_, pass, tape, true, varying).run();
    return {pass.partials, 1};
  }

  CpuMlp fused_;
  nn::MlpShape shape_;
  bool is_wide_;
};

class CpuNetworks final : public nn::TunedNetworks {
 public:
  // Values are jets of one component.
  std::unique_ptr<nn::FusedMlp> plan_mlp(Device /*device*/,
                                         const nn::MlpShape& /*shape*/) override {
    return nullptr;
  }

  std::unique_ptr<nn::FusedJets> plan_jets(Device device, const nn::MlpShape& shape) override {
    return std::make_unique<CpuMlp>(device, shape);
  }

  std::unique_ptr<nn::StreamedMlp> plan_streamed(Device device,
                                                 const nn::MlpShape& shape) override {
    return std::make_unique<CpuStreamedMlp>(device, shape);
  }

  bool run_grid(nn::Workspace& workspace, nn::GridTask task, const nn::GridPass& pass, int order,
                std::span<const nn::GridLevel> /*levels*/) override {
    const bool scatter = task == nn::GridTask::table_gradient;
    if ((scatter && pass.stochastic) || !GridBlock::serves(pass)) return false;
    BlockedGrid kernel{pass, task, order};
    // One thread takes all of a level, so the order of its sums is fixed.
    if (scatter) kernel.pass.work.block_rows = pass.work.rows;
    if (task == nn::GridTask::forward) {  // The fewer threads read a level, the better.
      const int parts = ceil_div(4 * workspace.device().compute_units, pass.work.slices);
      kernel.pass.work.block_rows *= ceil_div(pass.work.blocks(), parts);
    }
    workspace.queue().launch(kernel, {kernel.tasks()});
    return true;
  }
};

const RegisterKernels<
    KernelList<PackWeights, FusedMlp, ChainRule, MapRows, FindRatios, BlockedGrid>>
    kKernels;
const backend::RegisterExtension<nn::TunedNetworks, CpuNetworks> kExtension;

}  // namespace
}  // namespace smalt::cpu
