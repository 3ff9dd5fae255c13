#include "backends/cuda/kmeans/planner.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

using cuda::KMeansShape;

constexpr KMeansShape kColours{DType::float32, DType::float32, 3, 64};
constexpr KMeansShape kTable{DType::float32, DType::float32, 14, 127};
constexpr KMeansShape kEmbeddings{DType::float32, DType::bfloat16, 768, 4096};

class KMeansOnCuda : public CompileTest {
 protected:
  static void expect_no_spills(const KernelSource& kernel) {
    const cuda::Compiled compiled = compile(kernel);
    EXPECT_EQ(spilled_bytes(compiled), 0) << kernel.type << "\n" << compiled.log;
    EXPECT_EQ(compiled.log.find("serialized"), std::string::npos) << compiled.log;
  }
};
SMALT_FOR_EVERY_GPU(KMeansOnCuda);

TEST_P(KMeansOnCuda, FewColumnsAreSearchedDirectly) {
  for (const KMeansShape& shape :
       {kColours, KMeansShape{DType::float64, DType::float16, 8, 9000}}) {
    EXPECT_FALSE(cuda::plan_tensor(gpu(), shape));
    const cuda::DirectPlan plan = cuda::plan_direct(gpu(), shape).value();  // NOLINT
    EXPECT_LE(plan.scratch_bytes, gpu().shared_bytes);
    expect_no_spills(plan.search);
  }
}

TEST_P(KMeansOnCuda, ManyColumnsUseTensorCoresWhereThereAreAny) {
  for (const KMeansShape& shape : {kTable, kEmbeddings}) {
    const auto plan = cuda::plan_tensor(gpu(), shape);
    ASSERT_EQ(plan.has_value(), gpu().capability >= 80);
    if (!plan) continue;
    EXPECT_LE(plan->scratch_bytes * plan->search.groups_per_unit, gpu().shared_bytes);
    expect_no_spills(plan->search);
    for (const KernelSource& kernel : {plan->round_rows, plan->round_centres, plan->resolve}) {
      EXPECT_FALSE(compile(kernel).cubin.empty());
    }
  }
}

TEST_P(KMeansOnCuda, TheRemediesForDifficultRowsCompile) {
  const auto plan = cuda::plan_tensor(gpu(), kEmbeddings);
  if (!plan) GTEST_SKIP() << "it has no tensor cores that we use";
  const cuda::MovePlan moves = cuda::plan_moves(kEmbeddings, 2);
  if (!plan->rescore) FAIL() << "it has no second search";
  for (const KernelSource& kernel :
       {cuda::find_regions_kernel(DType::float32), plan->describe, *plan->rescore, plan->settle,
        moves.place, moves.sort, moves.sum}) {
    EXPECT_FALSE(compile(kernel).cubin.empty());
  }
}

TEST(KMeansPlans, OnlyTheSearchIsCompiledForTheNumberOfColumns) {
  const auto others = [](int columns) {
    const KMeansShape shape{DType::float32, DType::float32, columns, 5000};
    const cuda::TensorPlan plan = cuda::plan_tensor(kHopper, shape).value();  // NOLINT
    return std::vector{plan.round_rows.type,
                       plan.describe.type,
                       plan.round_centres.type,
                       plan.resolve.type,
                       plan.settle.type,
                       cuda::plan_moves(shape, 2).sum.type,
                       cuda::plan_step(kmeans::Step::measure_cost, shape).type};
  };
  EXPECT_EQ(others(500), others(1537));
}

TEST_P(KMeansOnCuda, CentresStayInSharedMemoryIfTheyFit) {
  if (gpu().capability < 80) GTEST_SKIP() << "it has no tensor cores that we use";
  const auto search = [&](int columns, int clusters) {
    const KMeansShape shape{DType::float32, DType::float32, columns, clusters};
    const KernelSource kernel = cuda::plan_tensor(gpu(), shape).value().search;  // NOLINT
    expect_no_spills(kernel);
    return kernel.type;
  };
  for (const auto& [columns, clusters] : {std::pair(30, 100), {62, 700}, {142, 250}}) {
    EXPECT_NE(search(columns, clusters).find("Resident"), std::string::npos);
  }
  for (const auto& [columns, clusters] : {std::pair(14, 9000), {128, 1024}, {384, 300}}) {
    EXPECT_NE(search(columns, clusters).find(gpu().capability == 90 ? "Stationary" : "Streamed"),
              std::string::npos);
  }
  for (const auto& [columns, clusters] : {std::pair(200, 100), {9000, 200}}) {
    EXPECT_NE(search(columns, clusters).find("Streamed"), std::string::npos);
  }
}

TEST_P(KMeansOnCuda, TeamsOfLanesServeEveryOtherShape) {
  const KMeansShape shape{DType::float64, DType::float64, 300'000, 5};
  EXPECT_FALSE(cuda::plan_direct(gpu(), shape) || cuda::plan_tensor(gpu(), shape));
  expect_no_spills(cuda::assign_by_teams(shape));
}

TEST_P(KMeansOnCuda, TheOtherStepsAreSpecialised) {
  using enum kmeans::Step;
  for (const kmeans::Step step : {measure_cost, draw_seeds, try_seeds, transform}) {
    expect_no_spills(cuda::plan_step(step, kTable));
  }
}

TEST(KMeansKernelQuota, KeepsTheShapesThatItHasAndRefusesMore) {
  cuda::KernelQuota quota(2);
  for (const KMeansShape& shape : {kColours, kTable, kEmbeddings, kColours}) {
    EXPECT_EQ(quota.admits(cuda::assign_by_teams(shape)), shape.columns != kEmbeddings.columns);
  }
}

}  // namespace
}  // namespace smalt::testing
