// Fused attention fits each GPU's shared memory, compiles, and keeps its tiles in registers.
#include "backends/cuda/attention/flash.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

using AttentionOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(AttentionOnCuda);

TEST_P(AttentionOnCuda, CommonHeadsTrainOnTheTensorCores) {
  for (const i64 features : {8, 64, 80, 128}) {
    const auto plans = cuda::plan_attention(gpu(), {.dtype = DType::bfloat16,
                                                    .features = features,
                                                    .value_features = features,
                                                    .trains = true});
    EXPECT_EQ(plans.size(), gpu().capability >= 80 ? 3 : 0) << features;
  }
}

TEST_P(AttentionOnCuda, AMaskAndDropoutSpillLittle) {
  constexpr int kMostSpilledBytes = 64;
  const tensor::AttentionKind kind{DType::float16, 64, 64, DType::float16, true, true, true};
  for (const cuda::FlashPlan& plan : cuda::plan_attention(gpu(), kind)) {
    EXPECT_LE(spilled_bytes(compile(cuda::attention_source(gpu(), plan))), kMostSpilledBytes);
  }
}

}  // namespace
}  // namespace smalt::testing
