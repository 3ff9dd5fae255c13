#include "backends/cuda/mlp/jets/planner.hpp"

#include <algorithm>
#include <bit>

#include "backends/cuda/mlp/planner.hpp"
#include "backends/cuda/runtime/initializer.hpp"

namespace smalt::cuda {
namespace {

constexpr int kMostWarps = 16;  // On a multiprocessor, so that each thread has 128 registers.
constexpr int kSingleLayerThreads = 512;
constexpr int kReservedBytes = 2048;  // Of shared memory for each block: ours and the driver's.

std::string initializer_of(const nn::JetForm& form) {
  return designated_initializer(
      "smalt::nn::JetForm",
      {{"firsts", form.firsts}, {"seconds", form.seconds}, {"mixed", form.mixed}});
}

std::string initializer_of(const ComponentTypes& types) {
  return designated_initializer("smalt::cuda::ComponentTypes",
                                {{"columns", types.columns}, {"codes", types.codes}});
}

std::string initializer_of(const JetPlan& plan) {
  return designated_initializer("smalt::cuda::JetPlan",
                                {{"shape", shape_initializer(plan.shape)},
                                 {"form", initializer_of(plan.form)},
                                 {"input", initializer_of(plan.input)},
                                 {"output", initializer_of(plan.output)},
                                 {"backward", plan.backward},
                                 {"loss", enumerator("smalt::nn::Loss", plan.loss)},
                                 {"input_gradient", initializer_of(plan.input_gradient)},
                                 {"sums_gradient", plan.sums_gradient},
                                 {"redoes", plan.redoes},
                                 {"warps", plan.warps},
                                 {"groups", plan.groups},
                                 {"kept_on_chip", plan.kept_on_chip}});
}

int resident_blocks(const Gpu& gpu, const JetPlan& plan) {
  const i64 by_memory =
      (gpu.shared_bytes + kReservedBytes) / (plan.shared_bytes() + kReservedBytes);
  return static_cast<int>(std::min<i64>(by_memory, kMostWarps / plan.warps));
}

// The first layers' sums wait longest, so they get whatever shared memory the blocks leave spare.
JetPlan with_sums_on_chip(const Gpu& gpu, JetPlan plan) {
  for (int layer = 0; layer < plan.last(); ++layer) {
    JetPlan more = plan;
    more.kept_on_chip += plan.sizes(layer).sums;
    if (resident_blocks(gpu, more) < resident_blocks(gpu, plan)) break;
    plan = more;
  }
  return plan;
}

}  // namespace

// In the widest layer each warp takes two bands and about four slabs, which is 32 registers of
// results. The tile is then as tall as keeps enough warps busy, and as shared memory allows.
std::optional<JetPlan> with_tile(const Gpu& gpu, JetPlan plan) {
  constexpr int kPatchesEach = 8;
  const int bands = std::max(plan.widest_layer(), plan.inputs()) / JetPlan::kBand;
  const int bands_each = bands > 2 * kMostWarps ? 4 : 2 - bands % 2;
  const int across = bands / bands_each;
  const bool colours_apart =
      plan.loss == nn::Loss::relative_l2_luminance && plan.shape.outputs > JetPlan::kBand;
  if (gpu.matrix_unit() == MatrixUnit::none || across > kMostWarps || colours_apart) return {};

  const auto power_below = [](int n) {
    return static_cast<int>(std::bit_floor<u32>(std::max(n, 1)));
  };
  const int groups_each = power_below(kPatchesEach / (bands_each * plan.form.components()));
  const int down = power_below((bands > 8 ? kMostWarps : kMostWarps / 2) / across);
  // The weight gradient takes two slabs at a time.
  const int fewest_groups = plan.sums_gradient ? 1 + plan.form.components() % 2 : 1;
  for (plan.groups = std::max(down * groups_each, fewest_groups); plan.groups >= fewest_groups;
       plan.groups /= 2) {
    plan.warps = across * std::min(down, plan.groups);
    if (resident_blocks(gpu, plan) > 0) return with_sums_on_chip(gpu, plan);
  }
  return {};
}

bool is_single_layer(const JetPlan& plan) {
  constexpr int kMostRegisters = 32;  // For a row and the weights; their gradients take as many.
  const nn::MlpShape& shape = plan.shape;
  return shape.hidden_layers == 0 && !plan.redoes && plan.loss != nn::Loss::relative_l2_luminance &&
         shape.parameter_count() <= kSingleLayerThreads &&
         (plan.input.columns + 1) * (plan.form.components() + shape.outputs) <= kMostRegisters;
}

KernelSource jet_source(const Gpu& gpu, const JetPlan& plan) {
  const char* name = plan.redoes     ? "nn::RedoStrays"
                     : plan.backward ? "nn::JetsBackward"
                                     : "nn::JetsForward";
  if (is_single_layer(plan)) {
    return {.name = name,
            .variant = "single layer",
            .type = concat("smalt::cuda::SingleLayer<", initializer_of(plan), ">"),
            .source = "#include \"backends/cuda/mlp/jets/single.cuh\"\n",
            .group_size = kSingleLayerThreads,
            .groups_per_unit = 2};
  }
  return {.name = name,
          .variant = plan.splits_products() ? "split tf32" : "tf32",
          .type = concat("smalt::cuda::JetMlp<", initializer_of(plan), ">"),
          .source = "#include \"backends/cuda/mlp/jets/kernel.cuh\"\n",
          .group_size = 32 * plan.warps,
          .groups_per_unit = resident_blocks(gpu, plan)};
}

}  // namespace smalt::cuda
