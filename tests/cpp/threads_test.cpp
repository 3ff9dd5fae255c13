// Several threads use Smalt at once. `make test-threads` runs these under ThreadSanitizer.
#include "smalt/backend/threads.hpp"

#include <future>
#include <numeric>

#include "smalt/kmeans.hpp"
#include "smalt/model.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

constexpr int kThreads = 3;
constexpr const char* kConfig = R"({
  "encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 6},
  "network": {"n_neurons": 16, "n_hidden_layers": 1}})";

// Every thread must get what one gets alone.
template <class Work>
void expect_agreement(const Work& work) {
  std::vector<std::future<decltype(work())>> results;
  results.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    results.push_back(std::async(std::launch::async, work));
  }
  const auto expected = work();
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
}

class Threads : public DeviceTest {
 protected:
  Threads() {
    for (std::size_t i = 0; i < values_.size(); ++i) values_[i] = static_cast<float>(i % 251) / 251;
  }

  ArrayRef rows() { return ArrayRef::host(values_.data(), std::ssize(values_) / 2, 2); }

  // Enough for the CPU to share among its pool.
  std::vector<float> values_ =
      std::vector<float>(device_.info().kind == DeviceKind::emulator ? 40 : 20'000);
};
SMALT_ON_EVERY_DEVICE(Threads);

TEST_P(Threads, EachTrainsItsOwnModel) {
  expect_agreement([&] {
    Model model(2, 2, kConfig, {.device = GetParam(), .deterministic = true});
    model.train_step(rows(), rows());
    return model.params();
  });
}

TEST_P(Threads, OneModelLosesNoStep) {
  Model model(2, 2, kConfig, {.device = GetParam()});
  expect_agreement([&] { return model.train_step(rows(), rows()).value() > 0; });
  EXPECT_EQ(model.steps(), kThreads + 1);
}

TEST_P(Threads, EachFitsItsOwnClusters) {
  expect_agreement([&] {
    std::vector<i32> labels(values_.size() / 2);
    KMeans({.clusters = 5, .max_iterations = 3}, device_)
        .fit(rows(), {}, ArrayRef::host(labels.data(), std::ssize(labels), 1));
    return labels;
  });
}

TEST(ThreadPool, SurvivesATaskThatThrows) {
  expect_agreement([] {
    std::vector<int> half(50);
    EXPECT_THROW(backend::parallel_for(100, [&](i64 index) { half.at(index) = 1; }),
                 std::out_of_range);
    std::vector<i64> squares(1000);
    backend::parallel_for(1000, [&](i64 index) { squares[index] = index * index; });
    EXPECT_EQ(std::reduce(squares.begin(), squares.end()), 332'833'500);
    return squares;
  });
}

}  // namespace
}  // namespace smalt::testing
