#include "backends/cuda/attention/flash.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <tuple>

#include "backends/cuda/runtime/initializer.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/buffer.hpp"

namespace smalt::cuda {
namespace {

using tensor::AttentionPhase;

// Of each thread: its accumulators, and an allowance for all else.
int flash_registers(const FlashPlan& plan) {
  constexpr int kOthers = 32;
  constexpr int kScores = FlashPlan::kSide / 2;
  if (plan.phase == AttentionPhase::forward) return plan.value_features / 2 + kScores + kOthers;
  const int sums = (plan.sums_keys ? plan.features : 0) +
                   (plan.keeps_keys() && plan.sums_values ? plan.value_features : 0);
  return sums / 2 + 2 * kScores + kOthers;
}

// Two warpgroups halve what is streamed for each. Failing that, whatever shared memory can hold.
bool fit_flash_plan(const Gpu& gpu, FlashPlan& plan) {
  for (plan.warpgroups = 2; plan.warpgroups > 0; --plan.warpgroups) {
    if (plan.shared_bytes() <= gpu.shared_bytes) return true;
  }
  return false;
}

}  // namespace

std::vector<FlashPlan> plan_attention(const Gpu& gpu, const tensor::AttentionKind& kind) {
  constexpr int kMostFeatures = 256;  // The columns of one thread's accumulators.
  const auto fits = [](i64 features) { return features % 8 == 0 && features <= kMostFeatures; };
  if (gpu.matrix_unit() == MatrixUnit::none || size_of(kind.dtype) != 2 || !fits(kind.features) ||
      !fits(kind.value_features) || kind.bias.value_or(kind.dtype) != kind.dtype ||
      !kind.has_positive_scale) {
    return {};
  }
  FlashPlan plan{.phase = AttentionPhase::forward,
                 .dtype = kind.dtype,
                 .features = round_up(static_cast<int>(kind.features), 16),
                 .value_features = round_up(static_cast<int>(kind.value_features), 16),
                 .biased = kind.bias.has_value(),
                 .drops = kind.drops};
  std::vector<FlashPlan> plans{plan};
  const auto add = [&](AttentionPhase phase, bool sums_keys, bool sums_values) {
    plan.phase = phase;
    plan.sums_keys = sums_keys;
    plan.sums_values = sums_values;
    plans.push_back(plan);
  };
  if (kind.trains) {
    const bool together = plan.features + plan.value_features <= kMostFeatures;
    add(AttentionPhase::queries, true, true);
    add(AttentionPhase::keys, true, together);
    if (!together) add(AttentionPhase::keys, false, true);
  }
  for (FlashPlan& each : plans) {
    if (!fit_flash_plan(gpu, each)) return {};
  }
  return plans;
}

KernelSource attention_source(const Gpu& gpu, const FlashPlan& plan) {
  constexpr std::array kNames{"tensor::Attention", "tensor::AttentionQueryGradient",
                              "tensor::AttentionKeyGradient"};
  constexpr int kRegisters = 1 << 16;
  const int threads = 128 * plan.warpgroups;
  const bool is_hopper = gpu.matrix_unit() == MatrixUnit::wgmma;
  const std::string fields = designated_initializer(
      "smalt::cuda::FlashPlan", {{"phase", enumerator("smalt::tensor::AttentionPhase", plan.phase)},
                                 {"dtype", plan.dtype},
                                 {"features", plan.features},
                                 {"value_features", plan.value_features},
                                 {"biased", plan.biased},
                                 {"drops", plan.drops},
                                 {"warpgroups", plan.warpgroups},
                                 {"sums_keys", plan.sums_keys},
                                 {"sums_values", plan.sums_values}});
  // One block's softmax hides behind another's products. mma.sync needs registers for operands too.
  const int registers = flash_registers(plan) + (is_hopper ? 0 : 32);
  const int blocks = std::min({2, kRegisters / threads / registers,
                               static_cast<int>(gpu.shared_bytes / plan.shared_bytes())});
  return {.name = kNames.at(static_cast<int>(plan.phase)),
          .variant = is_hopper ? "wgmma" : "mma.sync",
          .type = concat("smalt::cuda::FlashAttention<smalt::",
                         plan.dtype == DType::float16 ? "Half" : "BFloat16", ", ", fields, '>'),
          .source = concat(is_hopper ? "" : "#define SMALT_MMA_SYNC\n",
                           "#include \"backends/cuda/attention/flash.cuh\"\n"),
          .group_size = threads,
          .groups_per_unit = std::max(blocks, 1)};
}

namespace {

class CudaAttention final : public tensor::TunedAttention {
 public:
  bool takes(Device device, const tensor::AttentionKind& kind) override {
    return !launches_for(device, kind).plans.empty();
  }

  bool needs_aligned_rows() const override { return true; }

  void attend(const Queue& queue, const tensor::AttentionKind& kind,
              const tensor::AttentionPass& pass) override {
    const Launches& all = launches_for(queue.device(), kind);
    const Buffer<tensor::QueryFacts> facts(queue, pass.is_backward() ? pass.log_totals.size() : 0);
    for (std::size_t index = 0; index < all.plans.size(); ++index) {
      const FlashPlan& plan = all.plans[index];
      if ((plan.phase != AttentionPhase::forward) != pass.is_backward()) continue;
      const i64 tiles = plan.keeps_keys() ? i64{pass.key_heads} * ceil_div(pass.keys(), plan.rows())
                                          : i64{pass.heads} * ceil_div(pass.queries(), plan.rows());
      queue.launch(*all.kernels[index], FlashArguments{pass, facts.view()},
                   {pass.batch * tiles, 128 * plan.warpgroups, plan.shared_bytes()});
    }
  }

 private:
  struct Launches {
    std::vector<FlashPlan> plans;
    std::vector<const Kernel*> kernels;
  };

  const Launches& launches_for(Device device, const tensor::AttentionKind& kind) {
    const Gpu gpu = Gpu::of(device.info());
    const auto key = std::tuple(gpu.shared_bytes, gpu.matrix_unit(), kind);
    const std::scoped_lock lock(mutex_);
    if (const auto found = launches_.find(key); found != launches_.end()) return found->second;
    Launches made{plan_attention(gpu, kind)};
    for (const FlashPlan& plan : made.plans) {
      made.kernels.push_back(&shared_kernel(attention_source(gpu, plan)));
    }
    return launches_.emplace(key, std::move(made)).first->second;
  }

  std::mutex mutex_;
  std::map<std::tuple<i64, MatrixUnit, tensor::AttentionKind>, Launches> launches_;
};

const backend::RegisterExtension<tensor::TunedAttention, CudaAttention> kAttention;

}  // namespace
}  // namespace smalt::cuda
