#include "backends/cuda/kmeans/seeding.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

class SeedingOnCuda : public CompileTest {};
SMALT_FOR_EVERY_GPU(SeedingOnCuda);

TEST_P(SeedingOnCuda, TensorCoresMarkWhereThereAreAny) {
  const auto plan = cuda::plan_marking(gpu(), 768);
  ASSERT_EQ(plan.has_value(), gpu().capability >= 80);
  if (!plan) return;
  EXPECT_LE(plan->scratch_bytes, gpu().shared_bytes);
  const cuda::Compiled compiled = compile(plan->mark);
  EXPECT_EQ(spilled_bytes(compiled), 0) << compiled.log;
  EXPECT_EQ(compiled.log.find("serialized"), std::string::npos) << compiled.log;
  for (const KernelSource& kernel : {plan->round_rows, plan->round_candidates})
    EXPECT_FALSE(compile(kernel).cubin.empty());
}

TEST_P(SeedingOnCuda, TeamsOfLanesMeasure) {
  for (const auto& [name, columns] :
       {std::pair("TryCandidates", 128), {"FindRejections", 3}, {"MeasurePairs", 768}}) {
    const cuda::Compiled compiled =
        compile(cuda::measuring_kernel(name, cuda::measuring_lanes(columns)));
    EXPECT_EQ(spilled_bytes(compiled), 0) << compiled.log;
  }
}

TEST_P(SeedingOnCuda, WarpsMeasureWideRows) {
  const cuda::Compiled compiled = compile(cuda::trials_kernel(DType::float64));
  EXPECT_EQ(spilled_bytes(compiled), 0) << compiled.log;
}

}  // namespace
}  // namespace smalt::testing
