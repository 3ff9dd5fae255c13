// The fused MLP is compiled for its loss, so a loss that only a config selects needs a trial.
#include <array>

#include "backends/cuda/mlp/networks.hpp"
#include "backends/cuda/mlp/planner.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

using LossesOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(LossesOnCuda);

TEST_P(LossesOnCuda, HuberIsFusedWithoutSpilling) {
  alignas(16) std::array<float, 16> row{};
  const cuda::MatrixFormat format = cuda::format_of(Matrix::row_major(row.data(), 1, row.size()));
  const cuda::MlpPlan request{.shape = {.inputs = 16,
                                        .width = 16,
                                        .hidden_layers = 1,
                                        .outputs = 16,
                                        .precision = DType::float16},
                              .input = format,
                              .output = format,
                              .backward = true,
                              .loss = nn::Loss::huber};
  const auto launches = plan_mlp(gpu(), request, true);
  EXPECT_EQ(launches.empty(), gpu().capability < 80);
  for (const cuda::MlpLaunch& launch : launches) {
    EXPECT_EQ(spilled_bytes(compile(launch.source)), 0);
  }
}

}  // namespace
}  // namespace smalt::testing
