// The kernels over jets and for wide layers compile for every GPU that has tensor cores, and their
// tiles fit it.
#include "backends/cuda/mlp/jets/planner.hpp"
#include "backends/cuda/mlp/wide/kernels.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

using cuda::JetPlan;
using MlpOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(MlpOnCuda);

JetPlan training(int width, DType precision, nn::JetForm form) {
  constexpr u32 kFloatValues = 3;
  return {.shape = {.inputs = 16,
                    .width = width,
                    .hidden_layers = 2,
                    .outputs = 1,
                    .activation = nn::Activation::tanh,
                    .biases = true,
                    .precision = precision},
          .form = form,
          .input = {2, kFloatValues},
          .output = {1, kFloatValues},
          .backward = true,
          .input_gradient = {2, kFloatValues},
          .sums_gradient = true};
}

TEST_P(MlpOnCuda, JetsOfEveryWidthFindATileThatFits) {
  using Form = nn::JetForm;
  for (const Form form : {Form{}, Form::of_order(1), Form::of_order(2), Form{3, 0}, Form{3, 3}}) {
    for (int width = 1; width <= 1024; width += 7) {
      const auto plan = with_tile(gpu(), training(width, DType::float32, form));
      if (width <= 64 || gpu().capability < 80) {
        ASSERT_EQ(plan.has_value(), gpu().capability >= 80) << width;
      }
      if (!plan) continue;
      EXPECT_LE(plan->shared_bytes(), gpu().shared_bytes);
      EXPECT_EQ(plan->tile_lines() % 16, 0);
      const cuda::Tiling tiling = plan->tiling(plan->out(0));
      EXPECT_LE(tiling.across * tiling.down, plan->warps);
      EXPECT_EQ(tiling.across * tiling.bands * JetPlan::kBand, plan->out(0));
      EXPECT_EQ(tiling.down * tiling.groups, plan->groups);
    }
  }
}

TEST_P(MlpOnCuda, JetsCompile) {
  const DType precision = gpu().capability == 80 ? DType::float16 : DType::float32;
  const auto plan = with_tile(gpu(), training(64, precision, nn::JetForm::of_order(2)));
  if (!plan) GTEST_SKIP() << "it has no TF32";
  EXPECT_LT(spilled_bytes(compile(jet_source(gpu(), *plan))), 128);
  EXPECT_FALSE(compile(kernel_of<cuda::PackJetWeights>().source()).cubin.empty());
}

TEST_P(MlpOnCuda, ASingleLayerStaysInRegisters) {
  if (gpu().capability < 80) GTEST_SKIP() << "it has no kernel over jets";
  JetPlan plan = training(0, DType::float16, nn::JetForm::of_order(2));
  plan.shape.hidden_layers = 0;
  ASSERT_TRUE(is_single_layer(plan));
  EXPECT_EQ(spilled_bytes(compile(jet_source(gpu(), plan))), 0);
}

TEST_P(MlpOnCuda, WideLayersDoNotSpill) {
  if (gpu().capability < 80) GTEST_SKIP() << "it has no such tensor cores";
  using enum cuda::Epilogue;
  const cuda::WideKernels half(gpu(), DType::float16);
  const cuda::WideKernels single(gpu(), DType::float32);
  const int columns = half.widest_tile();
  for (const cuda::WideKernels& kernels : {half, single}) {
    EXPECT_GE(kernels.chain_ring(kernels.widest_tile()).stages, 3);
    EXPECT_GE(kernels.gradient_ring(kernels.widest_tile()).stages, 3);
  }
  const cuda::ChainRun runs[] = {{0, columns, activate, nn::Activation::relu, true},
                                 {columns, columns, activate, nn::Activation::relu, true},
                                 {columns, 16, store}};
  const cuda::ChainRun with_cross_terms[] = {{0, single.widest_tile(), mix}};
  for (const KernelSource& source :
       {half.chain(runs), half.gradient(columns), half.pack("Weights"), half.pack("Inputs"),
        single.chain(with_cross_terms), single.gradient(single.widest_tile())}) {
    const cuda::Compiled compiled = compile(source);
    EXPECT_EQ(spilled_bytes(compiled), 0) << source.type;
    EXPECT_NE(compiled.log.find(" 0 bytes stack frame"), std::string::npos) << compiled.log;
    EXPECT_EQ(compiled.log.find("serialized"), std::string::npos) << compiled.log;
  }
  EXPECT_FALSE(compile(half.pack("Seeds")).cubin.empty());
}

}  // namespace
}  // namespace smalt::testing
