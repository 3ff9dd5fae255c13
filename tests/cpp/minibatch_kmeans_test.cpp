#include "smalt/minibatch_kmeans.hpp"

#include <random>

#include "support.hpp"

namespace smalt::testing {
namespace {

TEST(RandomState, IsTheMersenneTwister) {
  RandomState ours(7);
  std::mt19937 standard(7);
  for (int i = 0; i < 2000; ++i) ASSERT_EQ(ours.next(), standard());
}

class MiniBatchTest : public DeviceTest {
 protected:
  static ArrayRef rows(std::vector<float>& values) {
    return ArrayRef::host(values.data(), std::ssize(values), 1);
  }
  static std::vector<float> centres(MiniBatchKMeans& model) {
    return std::get<std::vector<float>>(model.state().centres);
  }

  std::vector<float> first_{0, 2, 10, 14};
  std::vector<float> start_{0, 9};
  MiniBatchOptions options_{.clusters = 2, .given_centres = rows(start_).matrix};
};
SMALT_ON_EVERY_DEVICE(MiniBatchTest);

TEST_P(MiniBatchTest, CentresAreRunningMeansThatAnotherObjectCanResume) {
  MiniBatchKMeans model(options_, device_);
  model.partial_fit(rows(first_));
  MiniBatchKMeans resumed(options_, device_);
  resumed.state() = model.state();
  std::vector<float> second{3, 3};
  std::vector<i32> labels(2, -1);
  const MiniBatchFit fit =
      resumed.partial_fit(rows(second), {}, ArrayRef::host(labels.data(), 2, 1));
  EXPECT_EQ(centres(resumed), (std::vector<float>{2, 12}));
  EXPECT_EQ(resumed.state().weights, (std::vector<double>{4, 2}));
  EXPECT_EQ(labels, (std::vector{0, 0}));
  EXPECT_EQ(fit.inertia, 2);
}

TEST_P(MiniBatchTest, AFitSeedsItselfAndRunsItsEpochs) {
  MiniBatchKMeans model({.clusters = 2, .batch_rows = 2, .max_epochs = 9, .patience = {}}, device_);
  std::vector<i32> labels(4);
  EXPECT_EQ(model.fit(rows(first_), {}, ArrayRef::host(labels.data(), 4, 1)).steps, 18);
  EXPECT_EQ(labels, (std::vector{labels[0], labels[0], 1 - labels[0], 1 - labels[0]}));
}

TEST_P(MiniBatchTest, ACallThatThrowsKeepsTheState) {
  bool is_stopped = false;
  options_.poll = [&] {
    if (is_stopped) throw std::runtime_error("stopped");
  };
  MiniBatchKMeans model(options_, device_);
  model.partial_fit(rows(first_));
  const RandomState random = model.state().random;
  is_stopped = true;
  EXPECT_TRUE(throws<std::runtime_error>([&] { model.fit(rows(first_)); }, "stopped"));
  EXPECT_TRUE(throws<std::invalid_argument>(
      [&] { model.partial_fit(ArrayRef::host(first_.data(), 2, 2)); }, "X is 2 x 2"));
  EXPECT_EQ(centres(model), (std::vector<float>{1, 12}));
  EXPECT_EQ(model.state().random.key, random.key);
}

}  // namespace
}  // namespace smalt::testing
