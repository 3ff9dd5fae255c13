// Networks within users' kernels compile for the tensor cores, and stay in registers.
#include "backends/cuda/in_kernel/evaluators.hpp"
#include "backends/cuda/in_kernel/pack.cuh"
#include "cuda_support.hpp"
#include "nn/in_kernel/plan.hpp"

namespace smalt::testing {
namespace {

using InKernelOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(InKernelOnCuda);

std::string networks_of(const cuda::Gpu& gpu, const Model& model) {
  const nn::KernelPlan* const plan = &nn::KernelPlan::of(model, "the model");
  const bool is_old = gpu.matrix_unit() == cuda::MatrixUnit::none;
  return nn::networks_source(is_old ? nn::kPortableEvaluator : cuda::kWarpEvaluator, {&plan, 1});
}

constexpr const char* kWalk = R"(
    struct Walk {
      smalt::Network<3, 2> network;
      smalt::View<float> x;
      void operator()(smalt::Group& group) const {
        float at = x[group.rank()];
        while (group.team_any(at < 1)) at += network(group, {at, at, 0}, at < 1)[1];
        x[group.rank()] = at;
      }
    };)";

KernelSource kernel_that_calls(const cuda::Gpu& gpu, const char* config, DType precision) {
  const Model model(3, 2, config, {.device = "cpu", .precision = precision});
  return {.name = "Walk", .type = "Walk", .source = networks_of(gpu, model) + kWalk};
}

TEST_P(InKernelOnCuda, AGridAndAWideMlpSpillNothing) {
  const char* config =
      R"({"encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 13},
                           "network": {"n_neurons": 128, "n_hidden_layers": 3}})";
  EXPECT_EQ(spilled_bytes(compile(kernel_that_calls(gpu(), config, DType::float16))), 0);
}

TEST_P(InKernelOnCuda, ALongPointSpillsNothing) {
  const Model model(64, 64, R"({"encoding": {"otype": "Identity"},
                                "network": {"n_neurons": 128, "n_hidden_layers": 3}})",
                    {.device = "cpu", .precision = DType::float16});
  const std::string source = networks_of(gpu(), model) + R"(
    struct Long {
      smalt::Network<64, 64> network;
      smalt::StridedView<float, 2> x;
      void operator()(smalt::Group& group) const {
        const auto point = smalt::load_row<64>(group, x, group.rank());
        smalt::store_row(group, x, group.rank(), network(group, point));
      }
    };)";
  EXPECT_EQ(spilled_bytes(compile({.name = "Long", .type = "Long", .source = source})), 0);
}

TEST_P(InKernelOnCuda, TilesTakenInTurnSpillNothing) {
  const char* config = R"({"network": {"n_neurons": 64, "n_hidden_layers": 2}})";
  EXPECT_EQ(spilled_bytes(compile(kernel_that_calls(gpu(), config, DType::float32))), 0);
}

TEST_P(InKernelOnCuda, StagedWeightsSpillNothing) {
  if (gpu().matrix_unit() == cuda::MatrixUnit::none) GTEST_SKIP() << "it needs tensor cores";
  const Model model(3, 2, R"({"network": {"n_neurons": 128, "n_hidden_layers": 4}})",
                    {.device = "cpu", .precision = DType::float16});
  const nn::KernelPlan* const plan = &nn::KernelPlan::of(model, "the model");
  const std::string networks = nn::networks_source(cuda::kStagedWarpEvaluator, {&plan, 1});
  const std::string type = concat(cuda::kStagedWarpEvaluator.stager, "<Walk, 0>");
  EXPECT_EQ(spilled_bytes(compile({.name = "Walk", .type = type, .source = networks + kWalk})), 0);
}

TEST_P(InKernelOnCuda, WholeRowsSpillNothing) {
  const char* source = R"(
    struct Rows {
      smalt::StridedView<const float, 2> x;
      smalt::StridedView<smalt::Half, 2> y;
      void operator()(smalt::Group& group) const {
        smalt::store_row(group, y, group.rank(), smalt::load_row<36>(group, x, group.rank()));
      }
    };)";
  EXPECT_EQ(spilled_bytes(compile({.name = "Rows", .type = "Rows", .source = source})), 0);
}

TEST_P(InKernelOnCuda, FixedEncodingsCompileInTheOtherPrecisions) {
  const char* config = R"({"encoding": {"otype": "Composite", "nested": [
      {"otype": "SphericalHarmonics", "degree": 2, "dims_to_encode_begin": 0, "n_dims_to_encode": 3},
      {"otype": "OneBlob", "n_bins": 4, "dims_to_encode_begin": 0, "n_dims_to_encode": 1},
      {"otype": "Frequency", "n_frequencies": 1, "dims_to_encode_begin": 1, "n_dims_to_encode": 1}]},
    "network": {"n_neurons": [20, 9], "skip_connections": [1], "use_biases": true,
                "activation": "SiLU"}})";
  for (const DType precision : {DType::bfloat16, DType::float32}) {
    EXPECT_FALSE(compile(kernel_that_calls(gpu(), config, precision)).cubin.empty());
  }
  EXPECT_FALSE(compile(kernel_of<cuda::PackForWarps>().source()).cubin.empty());
}

}  // namespace
}  // namespace smalt::testing
