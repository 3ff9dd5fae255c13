// The networks' tuned kernels compile for every GPU, and the planner keeps them within its limits.
#include "backends/cuda/mlp_planner.hpp"
#include "backends/cuda/networks.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

using cuda::MlpLaunch;
using cuda::MlpPlan;
using NetworksOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(NetworksOnCuda);

cuda::MatrixFormat row_major(int columns, DType dtype) {
  alignas(16) static u8 memory;
  return cuda::format_of({&memory, 1, columns, columns, 1, dtype});
}

MlpPlan square_mlp(int width, int hidden_layers, DType precision, bool backward) {
  return {.shape = {.inputs = width,
                    .width = width,
                    .hidden_layers = hidden_layers,
                    .outputs = width,
                    .precision = precision},
          .input = row_major(width, precision),
          .output = row_major(width, backward ? DType::float32 : precision),
          .backward = backward,
          .loss = nn::Loss::l2};
}

TEST_P(NetworksOnCuda, Mlp64DoesNotSpill) {
  for (const DType precision : {DType::float16, DType::bfloat16}) {
    for (const bool training : {false, true}) {
      const auto launches = plan_mlp(gpu(), square_mlp(64, 4, precision, training), training);
      EXPECT_EQ(launches.empty(), gpu().capability < 80);
      if (gpu().capability == 90) {
        EXPECT_EQ(launches.size(), 1);
      }
      for (const MlpLaunch& launch : launches) {
        const cuda::Compiled compiled = compile(launch.source);
        EXPECT_EQ(spilled_bytes(compiled), 0) << launch.source.type;
        EXPECT_EQ(compiled.log.find("serialized"), std::string::npos) << compiled.log;
      }
    }
  }
}

TEST_P(NetworksOnCuda, SplitModelsSumEachLayerOnce) {
  for (const auto& [width, depth] : {std::pair{64, 12}, {128, 4}, {128, 1}, {48, 8}, {16, 19}}) {
    const auto launches = plan_mlp(gpu(), square_mlp(width, depth, DType::float16, true), true);
    EXPECT_TRUE(gpu().capability != 90 || !launches.empty()) << width << " x " << depth;
    int next_layer = 0;
    for (const MlpLaunch& launch : launches) {
      EXPECT_EQ(launch.plan.first_summed, next_layer);
      EXPECT_LE(launch.plan.shared_bytes(), gpu().shared_bytes);
      next_layer = launch.plan.end_summed;
    }
    EXPECT_EQ(next_layer, launches.empty() ? 0 : depth + 1);
  }
}

TEST_P(NetworksOnCuda, AnAwkwardMlpCompiles) {
  const MlpPlan request{
      .shape = {32, 41, 2, 3, nn::Activation::silu, nn::Activation::sigmoid, true, DType::float16},
      .input = row_major(27, DType::float32),
      .maps_input = true,
      .output = row_major(3, DType::bfloat16),
      .backward = true,
      .loss = nn::Loss::relative_l2_luminance,
      .input_gradient = row_major(27, DType::float32)};
  const auto launches = plan_mlp(gpu(), request, true);
  EXPECT_EQ(launches.empty(), gpu().capability < 80);
  for (const MlpLaunch& launch : launches) EXPECT_FALSE(compile(launch.source).cubin.empty());
}

TEST_P(NetworksOnCuda, GridsAndProductsDoNotSpill) {
  using enum nn::GridTask;
  for (const nn::GridTask task : {forward, input_gradient, table_gradient}) {
    EXPECT_EQ(spilled_bytes(compile(cuda::grid_source(task, 0, 3, 2, true))), 0);
  }
  if (gpu().capability >= 80) {
    EXPECT_EQ(spilled_bytes(compile(cuda::matmul_source(true, false))), 0);
  }
}

}  // namespace
}  // namespace smalt::testing
