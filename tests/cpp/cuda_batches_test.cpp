#include "backends/cuda/kmeans/batch/planner.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

class BatchesOnCuda : public CompileTest {
 protected:
  // These kernels are long, so only the oldest GPU with tensor cores and Hopper compile them.
  void SetUp() override {
    CompileTest::SetUp();
    if (gpu().capability != 80 && gpu().capability != 90) GTEST_SKIP() << "left to other GPUs";
  }
};
SMALT_FOR_EVERY_GPU(BatchesOnCuda);

TEST_P(BatchesOnCuda, NarrowProblemsAreSeededAndIteratedInOneKernelEach) {
  if (gpu().capability != 90) GTEST_SKIP() << "they use nothing that differs between GPUs";
  const cuda::KMeansShape shape{DType::float32, DType::float32, 1, 16, true};
  EXPECT_FALSE(cuda::plan_batch_tensor(gpu(), shape, 4096));
  const cuda::DirectPlan search = cuda::plan_direct(gpu(), shape).value();  // NOLINT
  EXPECT_FALSE(compile(cuda::iterate_directly(shape, search)).cubin.empty());
  EXPECT_FALSE(compile(cuda::seed_in_registers(shape)).cubin.empty());
}

TEST_P(BatchesOnCuda, ManyClustersUseTensorCoresFromFewColumnsOn) {
  for (const int columns : {8, 128}) {
    const cuda::KMeansShape shape{DType::float32, DType::float16, columns, 1000, true};
    const auto plan = cuda::plan_batch_tensor(gpu(), shape, 65'536).value();  // NOLINT
    const cuda::Compiled search = compile(plan.search.search);
    // Arguments that a single fit reads from constant memory take a few registers here.
    EXPECT_LE(spilled_bytes(search), 32) << search.log;
    EXPECT_EQ(search.log.find("serialized"), std::string::npos) << search.log;
    if (columns == 8) continue;
    for (const KernelSource& kernel : {plan.search.round_rows, plan.search.resolve})
      EXPECT_FALSE(compile(kernel).cubin.empty());
  }
}

}  // namespace
}  // namespace smalt::testing
