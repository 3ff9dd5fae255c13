#include "backends/cuda/kmeans/codebook/sources.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

class CodebookOnCuda : public CompileTest {
 protected:
  static void expect_no_spills(const KernelSource& kernel) {
    const cuda::Compiled compiled = compile(kernel);
    EXPECT_EQ(spilled_bytes(compiled), 0) << kernel.type << "\n" << compiled.log;
  }
};
SMALT_FOR_EVERY_GPU(CodebookOnCuda);

TEST_P(CodebookOnCuda, TeamsOfLanesMeasureDistances) {
  using enum kmeans::SearchStep;
  const auto form = cuda::RowForm::of(DType::float32, Matrix::row_major<Half>(nullptr, 16, 128));
  EXPECT_EQ(form.lanes, 8);
  for (const kmeans::SearchStep step : {scan, select_few, report_labels, sum_inertia}) {
    expect_no_spills(cuda::search_source(step, form));
  }
}

TEST_P(CodebookOnCuda, TheFilterKeepsItsTileInRegisters) {
  if (gpu().capability < 80) GTEST_SKIP() << "it has no tensor cores that we use";
  const auto form = cuda::RowForm::of(DType::float64, Matrix::row_major<double>(nullptr, 16, 768));
  expect_no_spills(cuda::rounding_source(form, true));
  for (const int tile : {16, 64}) expect_no_spills(cuda::score_source(tile));
}

}  // namespace
}  // namespace smalt::testing
