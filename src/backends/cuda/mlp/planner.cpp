#include "backends/cuda/mlp/planner.hpp"

#include <algorithm>
#include <array>
#include <tuple>

#include "backends/cuda/runtime/initializer.hpp"

namespace smalt::cuda {
namespace {

// Past these, the unrolled kernel takes too long to compile or cannot hold a layer.
constexpr int kMaxLayers = 20;
constexpr int kMaxWidth = 256;
constexpr int kBlockOverheadBytes = 2048;  // Ours and the driver's.

// The registers that a thread may use, when so many warpgroups share a multiprocessor's 65,536.
constexpr int register_budget(int warpgroups) { return std::min(255, 512 / warpgroups / 8 * 8); }

// An estimate for each thread, calibrated against ptxas's reports: the gradients' accumulators, the
// largest fragment and accumulator that one GEMM needs together, addresses, and some slack.
int registers_needed(const MlpPlan& plan) {
  int working = 0;
  int sign_bits = 0;
  for (int layer = plan.bottom; layer <= plan.top; ++layer) {
    if (plan.runs_forward(layer)) {
      working = std::max(working, plan.in(layer) / 4 + plan.out(layer) / 2);
    }
    if (plan.propagates(layer)) {
      working = std::max(working, plan.out(layer) / 4 + plan.in(layer) / 2);
    }
    if (plan.slopes(layer) == Slopes::in_bits) sign_bits += ceil_div(plan.in(layer), 64);
  }
  const bool packed = plan.bottom > 0 || plan.input.paired();
  const int inputs = plan.in(plan.bottom);
  working = std::max({working, inputs / (packed ? 4 : 2) + inputs / 8, plan.units(plan.top) / 4});
  constexpr int kAddressing = 22;
  // A launch for one layer cannot be split further, and a few spills cost less than not fusing.
  const int comfort = plan.backward ? std::min(working / 2, 24) : 12;
  const int essential = plan.accumulator_registers() + working + kAddressing;
  return plan.end_summed == plan.first_summed + 1 && essential + comfort > 255
             ? essential
             : essential + sign_bits + comfort;
}

bool fits(const Gpu& gpu, const MlpPlan& plan, int blocks) {
  return registers_needed(plan) <= register_budget(plan.warpgroups * blocks) &&
         blocks * (plan.shared_bytes() + kBlockOverheadBytes) <=
             gpu.shared_bytes + kBlockOverheadBytes;
}

// Divides a model into launches. Forward launches come first, and keep the input of every `span`-th
// layer in device memory. Each backward launch starts from the nearest of those checkpoints, and
// recomputes the activations above it.
class Splitter {
 public:
  Splitter(const Gpu& gpu, const MlpPlan& request, int span, bool sum_gradients)
      : gpu_(gpu), request_(request), span_(span), sum_gradients_(sum_gradients) {}

  // Empty if some launch does not fit.
  std::vector<MlpPlan> plans() && {
    for (int top = request_.last(); request_.backward && top >= 0;) top = add_backward(top);
    int end = request_.backward ? 0 : request_.last() + 1;
    for (const MlpPlan& plan : plans_) end = std::max(end, plan.bottom);
    for (; end > 0; end = plans_.front().bottom) plans_.insert(plans_.begin(), forward(end - 1));
    const auto too_large = [&](const MlpPlan& plan) { return !fits(gpu_, plan, 1); };
    return std::ranges::any_of(plans_, too_large) ? std::vector<MlpPlan>{} : std::move(plans_);
  }

 private:
  int kept_at_or_below(int layer) const { return layer - layer % span_; }

  MlpPlan forward(int top) const {
    MlpPlan plan = request_;
    plan.backward = false;
    plan.input_gradient = {};
    plan.scales_rows = false;
    plan.bottom = kept_at_or_below(top);
    plan.top = top;
    // Inference keeps nothing for later, so there a launch takes as many layers as fit.
    for (MlpPlan longer = plan;
         !request_.backward && --longer.bottom >= 0 && fits(gpu_, longer, 1);) {
      plan = longer;
    }
    plan.sends_signs = std::ranges::any_of(plans_, [&](const MlpPlan& later) {
      return later.needs_only_signs() && later.bottom == top + 1;
    });
    return plan;
  }

  // From `top` down through `lowest`, with nothing summed.
  MlpPlan backward(int top, int lowest) const {
    // Only ReLU's slopes show in its outputs. Others' come from running the layer below.
    const nn::Activation activation = request_.shape.activation;
    const bool plain = activation == nn::Activation::relu || activation == nn::Activation::none;
    MlpPlan plan = request_;
    plan.bottom =
        kept_at_or_below(plain || lowest > top ? std::min(lowest, top) : std::max(lowest - 1, 0));
    plan.top = top;
    plan.receives = !plans_.empty();
    plan.sums_loss = sum_gradients_ && !plan.receives;
    plan.sent = lowest - 1;
    if (lowest > 0) plan.input_gradient = {};
    return plan;
  }

  MlpPlan summing(MlpPlan plan, int lowest) const {
    if (sum_gradients_)
      std::tie(plan.first_summed, plan.end_summed) = std::pair(lowest, plan.top + 1);
    return plan;
  }

  // Takes as many layers as fit, and returns the highest that remains.
  int add_backward(int top) {
    for (int lowest = 0; lowest <= top; ++lowest) {
      const MlpPlan plan = summing(backward(top, lowest), lowest);
      if (!fits(gpu_, plan, 1)) continue;
      plans_.push_back(plan);
      return lowest - 1;
    }
    // Not even one layer fits, so its loss, its weight gradient and its input gradient each get a
    // launch.
    if (plans_.empty()) plans_.push_back(backward(top, top + 1));
    if (sum_gradients_) {
      MlpPlan sums = summing(backward(top, top + 1), top);
      sums.sent = -1;
      sums.divided = true;
      plans_.push_back(sums);
    }
    if (top > 0 || request_.input_gradient.columns > 0) plans_.push_back(backward(top, top));
    return top - 1;
  }

  const Gpu& gpu_;
  const MlpPlan& request_;
  int span_;
  bool sum_gradients_;
  std::vector<MlpPlan> plans_;
};

// The estimated time, in units of one layer's GEMM. Memory traffic makes any launch last at least
// kMemory of those, and a lone warpgroup leaves the tensor cores idle half the time.
int cost_of(const std::vector<MlpPlan>& plans) {
  constexpr int kStart = 2;
  constexpr int kMemory = 6;
  int total = 0;
  for (const MlpPlan& plan : plans) {
    int gemms = 0;
    for (int layer = plan.bottom; layer <= plan.top; ++layer) {
      gemms += int{plan.runs_forward(layer)} + int{plan.propagates(layer)} +
               int{plan.sums_gradient(layer)};
    }
    total += kStart + std::max(gemms, kMemory) * (plan.warpgroups == 1 ? 2 : 1);
  }
  return total;
}

std::string initializer_of(const MatrixFormat& format) {
  return designated_initializer("smalt::cuda::MatrixFormat", {{"columns", format.columns},
                                                              {"dtype", format.dtype},
                                                              {"unit_stride", format.unit_stride},
                                                              {"aligned", format.aligned},
                                                              {"dense", format.dense}});
}

std::string initializer_of(const MlpPlan& plan) {
  return designated_initializer("smalt::cuda::MlpPlan",
                                {{"shape", shape_initializer(plan.shape)},
                                 {"input", initializer_of(plan.input)},
                                 {"maps_input", plan.maps_input},
                                 {"output", initializer_of(plan.output)},
                                 {"backward", plan.backward},
                                 {"loss", enumerator("smalt::nn::Loss", plan.loss)},
                                 {"input_gradient", initializer_of(plan.input_gradient)},
                                 {"scales_rows", plan.scales_rows},
                                 {"bottom", plan.bottom},
                                 {"top", plan.top},
                                 {"receives", plan.receives},
                                 {"sent", plan.sent},
                                 {"first_summed", plan.first_summed},
                                 {"end_summed", plan.end_summed},
                                 {"sums_loss", plan.sums_loss},
                                 {"divided", plan.divided},
                                 {"warpgroups", plan.warpgroups},
                                 {"reversed", plan.reversed},
                                 {"sends_signs", plan.sends_signs}});
}

// Only numbers and enumerations reach the source.
KernelSource describe(const Gpu& gpu, const MlpPlan& plan, int blocks) {
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  return {.name = !plan.backward
                      ? "nn::MlpForward"
                      : concat("nn::MlpBackward<", plan.first_summed, ", ", plan.end_summed, ">"),
          .variant = wgmma ? "wgmma" : "mma.sync",
          .type = concat("smalt::cuda::FusedMlp<", initializer_of(plan), ">"),
          .source = concat(wgmma ? "" : "#define SMALT_MMA_SYNC\n",
                           "#include \"backends/cuda/mlp/fused.cuh\"\n"),
          .group_size = plan.warpgroups * 128,
          .groups_per_unit = blocks};
}

// Puts as many warpgroups on a multiprocessor as fit, since each hides the others' latency.
std::optional<MlpLaunch> most_parallel(const Gpu& gpu, MlpPlan plan) {
  const bool sums = plan.first_summed < plan.end_summed || plan.sums_loss;
  const int most = gpu.capability == 80 || gpu.capability / 10 == 9 ? 8 : 6;
  for (int total = most; total >= 1; --total) {
    // Each block writes a partial sum, so few are better. Without sums, small blocks start sooner.
    for (int blocks = sums ? 1 : std::max(total / 2, 1); blocks >= 1; --blocks) {
      plan.warpgroups = total / blocks;
      if (total % blocks == 0 && fits(gpu, plan, blocks)) {
        return MlpLaunch{plan, blocks, describe(gpu, plan, blocks)};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::string shape_initializer(const nn::MlpShape& shape) {
  std::string widths;
  for (const u16 width : shape.widths) widths += width == 0 ? "" : concat(width, ", ");
  return designated_initializer(
      "smalt::nn::MlpShape",
      {{"inputs", shape.inputs},
       {"width", shape.width},
       {"hidden_layers", shape.hidden_layers},
       {"outputs", shape.outputs},
       {"activation", enumerator("smalt::nn::Activation", shape.activation)},
       {"output_activation", enumerator("smalt::nn::Activation", shape.output_activation)},
       {"biases", shape.biases},
       {"precision", shape.precision},
       {"skips", concat(shape.skips, "UL")},
       {"widths", concat('{', widths, '}')}});
}

bool has_resident_kernel(const nn::MlpShape& shape) {
  return shape.precision != DType::float32 && shape.skips == 0 && shape.layers() <= kMaxLayers &&
         std::max({shape.inputs, shape.width, shape.outputs}) <= kMaxWidth;
}

MatrixFormat format_of(const Matrix& matrix) {
  if (matrix.data == nullptr) return {};
  const i64 size = size_of(matrix.dtype);
  const bool unit_stride = matrix.column_stride == 1;
  const bool starts_aligned = reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0;
  return {.columns = static_cast<int>(matrix.columns),
          .dtype = matrix.dtype,
          .unit_stride = unit_stride,
          .aligned = unit_stride && starts_aligned && matrix.columns * size % 16 == 0 &&
                     matrix.row_stride * size % 16 == 0,
          .dense = unit_stride && starts_aligned && matrix.row_stride == matrix.columns};
}

std::vector<MlpLaunch> plan_mlp(const Gpu& gpu, const MlpPlan& request, bool sum_gradients) {
  const nn::MlpShape& shape = request.shape;
  if (gpu.matrix_unit() == MatrixUnit::none || !has_resident_kernel(shape)) return {};
  std::vector<MlpPlan> plans;
  for (const int warpgroups : {2, 1}) {
    MlpPlan whole = request;
    whole.warpgroups = warpgroups;
    whole.scales_rows = shape.precision == DType::float16 && request.input_gradient.columns > 0;
    for (int span = shape.layers(); span >= 1; --span) {
      std::vector<MlpPlan> split = Splitter(gpu, whole, span, sum_gradients).plans();
      if (!split.empty() && (plans.empty() || cost_of(split) < cost_of(plans)))
        plans = std::move(split);
    }
  }
  std::vector<MlpLaunch> launches;
  for (MlpPlan& plan : plans) {
    plan.reversed = plans.size() > 1 && launches.size() % 2 == 0;
    const auto launch = most_parallel(gpu, plan);
    if (!launch) return {};
    launches.push_back(*launch);
  }
  return launches;
}

}  // namespace smalt::cuda
