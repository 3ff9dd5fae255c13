// The networks' tuned kernels compile for every GPU, and the planner keeps them within its limits.
#include <set>

#include "backends/cuda/grid/grids.hpp"
#include "backends/cuda/linalg/gemm.hpp"
#include "backends/cuda/mlp/networks.hpp"
#include "backends/cuda/mlp/planner.hpp"
#include "backends/cuda/runtime/memo.hpp"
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

// A grid's features lie by column, and the caller's float32 ones by row.
TEST_P(NetworksOnCuda, ASplitModelDoesNotSpillOnHopper) {
  if (gpu().capability != 90) GTEST_SKIP() << "it has no wgmma";
  MlpPlan bare = square_mlp(128, 4, DType::float16, true);
  bare.shape.inputs = 32;
  bare.shape.outputs = 3;
  bare.input = row_major(32, DType::float32);
  bare.output = row_major(3, DType::float32);
  MlpPlan after_a_grid = bare;
  after_a_grid.input = {32, DType::float16};
  after_a_grid.input_gradient = {32, DType::float32};
  for (const MlpPlan& request : {bare, after_a_grid}) {
    const auto launches = plan_mlp(gpu(), request, true);
    EXPECT_FALSE(launches.empty());
    for (const MlpLaunch& launch : launches) {
      const cuda::Compiled compiled = compile(launch.source);
      EXPECT_EQ(spilled_bytes(compiled), 0) << launch.source.type;
      EXPECT_EQ(compiled.log.find("serialized"), std::string::npos) << compiled.log;
    }
  }
}

TEST_P(NetworksOnCuda, RowsOfAnOddLengthDoNotSpill) {
  for (const bool training : {false, true}) {
    MlpPlan request = square_mlp(64, 4, DType::float16, training);
    request.shape.inputs = 63;
    request.input = row_major(63, DType::float16);
    for (const MlpLaunch& launch : plan_mlp(gpu(), request, training)) {
      EXPECT_EQ(spilled_bytes(compile(launch.source)), 0) << launch.source.type;
    }
  }
}

TEST_P(NetworksOnCuda, SplitModelsSumEachLayerOnceFromWhatEarlierLaunchesRelay) {
  for (const auto& [width, depth] :
       {std::pair{64, 12}, {128, 4}, {128, 1}, {128, 12}, {48, 8}, {16, 19}, {256, 3}}) {
    const auto launches = plan_mlp(gpu(), square_mlp(width, depth, DType::float16, true), true);
    const bool holds_a_layer = gpu().capability >= 80 && 2 * width * width < gpu().shared_bytes;
    ASSERT_EQ(!launches.empty(), holds_a_layer) << width << " x " << depth;
    std::set<int> inputs{0};
    std::set<int> signs;
    int deltas = -1;
    int unsummed = depth + 1;
    for (const auto& [plan, blocks, source] : launches) {
      EXPECT_LE(plan.shared_bytes(), gpu().shared_bytes);
      EXPECT_TRUE(inputs.contains(plan.bottom));
      if (!plan.backward) inputs.insert(plan.top + 1);
      if (plan.sends_signs) signs.insert(plan.top + 1);
      EXPECT_TRUE(!plan.needs_only_signs() || signs.contains(plan.bottom));
      EXPECT_EQ(plan.receives ? plan.top : -1, deltas);
      if (plan.sent >= 0) deltas = plan.sent;
      if (plan.first_summed == plan.end_summed) continue;
      EXPECT_EQ(plan.end_summed, unsummed);
      unsummed = plan.first_summed;
    }
    EXPECT_EQ(unsummed, launches.empty() ? depth + 1 : 0);
  }
}

TEST(NetworksOnHopper, NarrowEndsShareALaunchWithAWideLayerInInference) {
  MlpPlan request = square_mlp(64, 4, DType::float16, false);
  request.shape.width = 256;
  std::vector<int> bottoms;
  for (const MlpLaunch& launch : plan_mlp(kHopper, request, false)) {
    bottoms.push_back(launch.plan.bottom);
  }
  EXPECT_EQ(bottoms, (std::vector{0, 2, 3}));
}

TEST(Memo, ForgetsWhatWasUsedLongestAgo) {
  cuda::Memo<int, int, 3> memo;
  std::vector<int> made;
  for (const int key : {1, 2, 3, 1, 4, 1, 3, 2}) {
    EXPECT_EQ(memo.get(key, [&] { return -made.emplace_back(key); }), -key);
  }
  EXPECT_EQ(made, (std::vector{1, 2, 3, 4, 2}));
}

TEST_P(NetworksOnCuda, AWideMlpCompiles) {
  for (const MlpLaunch& launch : plan_mlp(gpu(), square_mlp(208, 1, DType::float16, true), true)) {
    EXPECT_FALSE(compile(launch.source).cubin.empty());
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

TEST_P(NetworksOnCuda, GridsCompileForHigherDerivatives) {
  using enum nn::GridTask;
  for (const int order : {1, 2}) {
    const cuda::PlanesForm all{.present = (1 << (1 << order)) - 1};
    const cuda::GridForm form{order, 2,   order == 1 ? 8 : 1, nn::Interpolation::smoothstep, all,
                              all,   true};
    for (const nn::GridTask task : {forward, input_gradient, table_gradient}) {
      EXPECT_FALSE(compile(cuda::GridKernel{task, form}.source()).cubin.empty());
    }
  }
}

TEST_P(NetworksOnCuda, EncodingsAndProductsDoNotSpill) {
  using enum nn::GridTask;
  const cuda::GridForm form{0, 3, 2, nn::Interpolation::smoothstep, {}, {.values = DType::float16}};
  EXPECT_EQ(spilled_bytes(compile(cuda::GridKernel{input_gradient, form}.source())), 0);
  for (const nn::GridTask task : {forward, table_gradient}) {
    using enum cuda::GridKernel::Role;
    for (const auto role : {coarse_levels, task == forward ? all_levels : fine_levels}) {
      EXPECT_EQ(spilled_bytes(compile(cuda::GridKernel{task, form, role}.source())), 0);
    }
  }
  const nn::ScalarFeatures blob{nn::ScalarFeatures::Kind::one_blob, 64};
  EXPECT_EQ(spilled_bytes(compile(cuda::encode_source(blob, DType::float16, true))), 0);
  if (gpu().capability >= 80) {
    EXPECT_EQ(spilled_bytes(compile(cuda::gemm_source(true, false))), 0);
    EXPECT_EQ(spilled_bytes(compile(cuda::gemm_source(false, false, true))), 0);
  }
}

}  // namespace
}  // namespace smalt::testing
