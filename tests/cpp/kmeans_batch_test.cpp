#include "smalt/kmeans_batch.hpp"

#include "support.hpp"

namespace smalt::testing {
namespace {

// Two problems, which are the columns of one matrix.
constexpr float kTwoColumns[] = {0, 5, 1, 50, 10, 6, 11, 51};

KMeansProblems by_columns(const float* values) {
  return {2, {{Matrix::row_major(values, 4, 2).column_range(0, 1)}, 1}};
}

TEST(KMeansBatch, TakesStridesAndSharedCentres) {
  const float centres[] = {0, 11};
  KMeansProblems problems = by_columns(kTwoColumns);
  problems.initial_centres = {ArrayRef::host(centres, 2, 1)};
  const Clusterings found = fit_kmeans(problems, {.clusters = 2}, Device("cpu"));
  EXPECT_EQ(found.labels.to_host(), (std::vector{0, 0, 1, 1, 0, 1, 0, 1}));
  EXPECT_EQ(found.inertia, (std::vector{1.0, 1.0}));
  ASSERT_EQ(found.dtype, DType::float32);
  const View<float> means = found.centres.view().as<float>();
  EXPECT_EQ(std::vector(means.data(), means.data() + means.size()),
            (std::vector{0.5F, 10.5F, 5.5F, 50.5F}));
}

TEST(KMeansBatch, RefusesWhatOnlyOneFitCanHave) {
  KMeansOptions options{.clusters = 2};
  options.log = [](const std::string& /*line*/) {};
  EXPECT_THROW(fit_kmeans(by_columns(kTwoColumns), options, Device("cpu")), std::invalid_argument);
  KMeansProblems reversed = by_columns(kTwoColumns);
  reversed.rows.stride = -1;
  EXPECT_THROW(fit_kmeans(reversed, {.clusters = 2}, Device("cpu")), std::invalid_argument);
}

TEST(KMeansBatch, EndsWhenItsPollThrows) {
  KMeansOptions options{.clusters = 2};
  options.poll = [] { throw std::domain_error("enough"); };
  EXPECT_THROW(fit_kmeans(by_columns(kTwoColumns), options, Device("cpu")), std::domain_error);
}

}  // namespace
}  // namespace smalt::testing
