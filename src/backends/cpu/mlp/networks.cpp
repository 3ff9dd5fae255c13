// Plans and launches the CPU's fused MLP, GEMM and grid kernels.
#include "backends/cpu/grid/blocked.hpp"
#include "backends/cpu/mlp/fused.hpp"
#include "backends/cpu/mlp/jets.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cpu {
namespace {

#ifdef __AVX512BF16__
const RegisterKernels<KernelList<FusedMlp<true>>> kPairedKernel;
#endif

constexpr i64 kForwardTaskRows = 4 * kBlockRows;

// The rows of a partial depend on no thread count, so neither does the gradient.
i64 rows_of_a_partial(i64 rows, i64 partial_floats, i64 fewest) {
  constexpr i64 kMostPartials = 128;
  constexpr i64 kMostPartialFloats = 16 << 20;
  const i64 most = clamp(kMostPartialFloats / partial_floats, i64{1}, kMostPartials);
  return max(round_up(ceil_div(rows, most), kBlockRows), fewest);
}
constexpr i64 kLinesWorthAPartial = 512;

template <bool Pairs>
class CpuMlp final : public nn::FusedMlp {
 public:
  explicit CpuMlp(const nn::MlpShape& shape) : shape_(shape) {}

  bool forward(nn::Workspace& workspace, const nn::MlpPass& pass) override {
    return launch(workspace, pass, kForwardTaskRows, false);
  }

  std::optional<nn::Partials> backward(nn::Workspace& workspace, nn::MlpPass pass,
                                       bool sum_gradients) override {
    const i64 task_rows =
        rows_of_a_partial(pass.input.rows, shape_.partial_stride(), kLinesWorthAPartial);
    const i64 count = ceil_div(pass.input.rows, task_rows);
    if (sum_gradients) pass.partials = workspace.take<float>(count * shape_.partial_stride());
    if (!launch(workspace, pass, task_rows, true)) return std::nullopt;
    return nn::Partials{pass.partials, static_cast<int>(count)};
  }

 private:
  using Kernel = cpu::FusedMlp<Pairs>;

  // A launch has ended when it returns, so the host can decide whether to redo it in float32.
  bool launch(nn::Workspace& workspace, const nn::MlpPass& pass, i64 task_rows,
              bool backward) const {
    const i64 scratch_bytes = Kernel::scratch_floats(shape_, backward) * i64{sizeof(float)};
    if (scratch_bytes > workspace.device().scratchpad_bytes) return false;
    const i64 size = padded_offset(shape_, shape_.layers());
    float* forward = workspace.take<float>(size).data();
    float* reverse = workspace.take<float>(backward ? size : 0).data();
    u32 strayed = 0;
    const auto run = [&](const nn::MlpShape& shape, bool again) {
      workspace.queue().launch(
          PackWeights{shape, Pairs, pass.parameters.data(), {forward, reverse}},
          shape_for_items(workspace.device(), size, 2));
      workspace.queue().launch(
          Kernel{shape, pass, {forward, reverse}, task_rows, {&strayed, 1}, again},
          {ceil_div(pass.input.rows, task_rows), 1, scratch_bytes});
    };
    run(shape_, false);
    if (strayed != 0) {
      nn::MlpShape exact = shape_;
      exact.precision = DType::float32;
      run(exact, true);
    }
    return true;
  }

  nn::MlpShape shape_;
};

class CpuJets final : public nn::FusedJets {
 public:
  CpuJets(Device device, const nn::MlpShape& shape) : device_(device), shape_(shape) {}

  bool serves(nn::JetForm form, nn::Loss /*loss*/) override {
    return scratch_bytes(form, true) <= device_.info().scratchpad_bytes;
  }

  void forward(nn::Workspace& workspace, const nn::JetPass& pass) override {
    launch(workspace, pass, kForwardTaskRows, false);
  }

  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients) override {
    const i64 task_rows = rows_of_a_partial(pass.rows_each(), pass.partial_stride(),
                                            kLinesWorthAPartial >> pass.form.order());
    const i64 count = ceil_div(pass.rows_each(), task_rows);
    if (sum_gradients) pass.partials = workspace.take<float>(count * pass.partial_stride());
    launch(workspace, pass, task_rows, true);
    return {pass.partials, static_cast<int>(count)};
  }

 private:
  i64 scratch_bytes(nn::JetForm form, bool backward) const {
    return JetMlp::scratch_floats(shape_, form, backward) * i64{sizeof(float)};
  }

  void launch(nn::Workspace& workspace, const nn::JetPass& pass, i64 task_rows,
              bool backward) const {
    const i64 size = padded_offset(shape_, shape_.layers()) * pass.members;
    float* forward = workspace.take<float>(size).data();
    float* reverse = workspace.take<float>(backward ? size : 0).data();
    workspace.queue().launch(PackWeights{.shape = shape_,
                                         .parameters = pass.parameters.data(),
                                         .packed = {forward, reverse},
                                         .keeps_range = true,
                                         .members = pass.members},
                             shape_for_items(workspace.device(), size, 2));
    workspace.queue().launch(JetMlp{shape_, pass, {forward, reverse}, task_rows},
                             {ceil_div(pass.rows_each(), task_rows) * pass.members, 1,
                              scratch_bytes(pass.form, backward)});
  }

  Device device_;
  nn::MlpShape shape_;
};

class CpuNetworks final : public nn::TunedNetworks {
 public:
  std::unique_ptr<nn::FusedMlp> plan_mlp(Device device, const nn::MlpShape& shape) override {
    if (!shape.is_uniform()) return nullptr;
    if (shape.precision == DType::bfloat16 && device.info().architecture == "avx512bf16") {
      return std::make_unique<CpuMlp<kHasPairs>>(shape);
    }
    return std::make_unique<CpuMlp<false>>(shape);
  }

  std::unique_ptr<nn::FusedJets> plan_jets(Device device, const nn::MlpShape& shape) override {
    return std::make_unique<CpuJets>(device, shape);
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

const RegisterKernels<KernelList<PackWeights, FusedMlp<false>, JetMlp, BlockedGrid>> kKernels;
const backend::RegisterExtension<nn::TunedNetworks, CpuNetworks> kExtension;

}  // namespace
}  // namespace smalt::cpu
