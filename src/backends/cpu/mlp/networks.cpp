// Plans and launches the CPU's fused MLP and grid kernels.
#include "backends/cpu/grid/blocked.hpp"
#include "backends/cpu/mlp/fused.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cpu {
namespace {

class CpuMlp final : public nn::FusedJets {
 public:
  CpuMlp(Device device, const nn::MlpShape& shape) : device_(device), shape_(shape) {}

  bool serves(nn::JetForm form, nn::Loss /*loss*/) override {
    const MlpTask largest{shape_, form, shape_.inputs, true, MatrixUnit::vectors};
    return MlpLayout(largest).scratch_size * i64{sizeof(float)} <= device_.info().scratchpad_bytes;
  }

  // No row's result depends on its task, so these may suit the threads.
  void forward(nn::Workspace& workspace, const nn::JetPass& pass) override {
    constexpr i64 kWorkWorthATask = 1 << 19;
    constexpr i64 kMostWork = 1 << 27;  // Between looks for an interrupt.
    const MlpTask task = task_of(pass, false);
    const MlpLayout layout(task);
    const i64 row_work = shape_.parameter_count() * pass.form.components();
    const i64 share = ceil_div(pass.input.of[0].rows, 4 * i64{device_.info().compute_units});
    const i64 rows =
        clamp(share, ceil_div(kWorkWorthATask, row_work), ceil_div(kMostWork, row_work));
    launch(workspace, layout, {task, pass, nullptr, round_up(rows, layout.block_rows)});
  }

  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients) override {
    const MlpTask task = task_of(pass, true);
    const MlpLayout layout(task);
    const i64 task_rows = round_up(rows_of_a_partial(pass), layout.block_rows);
    const i64 count = ceil_div(pass.rows_each(), task_rows);
    if (sum_gradients) pass.partials = workspace.take<float>(count * pass.partial_stride());
    launch(workspace, layout, {task, pass, nullptr, task_rows});
    return {pass.partials, static_cast<int>(count)};
  }

 private:
  MlpTask task_of(const nn::JetPass& pass, bool backward) const {
    return {shape_, pass.form, pass.input.columns(), backward, matrix_unit(device_.info())};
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
    return max(ceil_div(pass.rows_each(), most), lines / components);
  }

  void launch(nn::Workspace& workspace, const MlpLayout& layout, FusedMlp kernel) const {
    const i64 size = layout.packed_size * kernel.pass.members;
    kernel.weights = workspace.take<float>(size).data();
    workspace.queue().launch(
        PackWeights{kernel.task, kernel.pass.parameters, kernel.weights, kernel.pass.members},
        shape_for_items(workspace.device(), size, 2));
    workspace.queue().launch(kernel_on<FusedMlp>(layout.unit), kernel,
                             {kernel.tasks(), 1, layout.scratch_size * i64{sizeof(float)}});
  }

  Device device_;
  nn::MlpShape shape_;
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

const RegisterKernels<KernelList<PackWeights, FusedMlp, BlockedGrid>> kKernels;
const backend::RegisterExtension<nn::TunedNetworks, CpuNetworks> kExtension;

}  // namespace
}  // namespace smalt::cpu
