// Plans and launches the CPU's fused MLP, GEMM and grid kernels.
#include "backends/cpu/grid/blocked.hpp"
#include "backends/cpu/mlp/fused.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cpu {
namespace {

#ifdef __AVX512BF16__
const RegisterKernels<KernelList<FusedMlp<true>>> kPairedKernel;
#endif

template <bool Pairs>
class CpuMlp final : public nn::FusedMlp {
 public:
  explicit CpuMlp(const nn::MlpShape& shape) : shape_(shape) {}

  bool forward(nn::Workspace& workspace, const nn::MlpPass& pass) override {
    constexpr i64 kTaskRows = 4 * kBlockRows;
    return launch(workspace, pass, kTaskRows, false);
  }

  // The rows of a partial depend on no thread count, so neither does the gradient.
  std::optional<nn::Partials> backward(nn::Workspace& workspace, nn::MlpPass pass,
                                       bool sum_gradients) override {
    constexpr i64 kRowsWorthAPartial = 512;
    constexpr i64 kMostPartials = 128;
    constexpr i64 kMostPartialFloats = 16 << 20;
    const i64 most = clamp(kMostPartialFloats / shape_.partial_stride(), i64{1}, kMostPartials);
    const i64 task_rows =
        max(round_up(ceil_div(pass.input.rows, most), kBlockRows), kRowsWorthAPartial);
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

class CpuNetworks final : public nn::TunedNetworks {
 public:
  std::unique_ptr<nn::FusedMlp> plan_mlp(Device device, const nn::MlpShape& shape) override {
    if (shape.precision == DType::bfloat16 && device.info().architecture == "avx512bf16") {
      return std::make_unique<CpuMlp<kHasPairs>>(shape);
    }
    return std::make_unique<CpuMlp<false>>(shape);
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

const RegisterKernels<KernelList<PackWeights, FusedMlp<false>, BlockedGrid>> kKernels;
const backend::RegisterExtension<nn::TunedNetworks, CpuNetworks> kExtension;

}  // namespace
}  // namespace smalt::cpu
