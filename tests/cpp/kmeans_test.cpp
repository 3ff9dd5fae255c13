#include "smalt/kmeans.hpp"

#include <array>
#include <cmath>

#include "kmeans/split/wire.hpp"
#include "smalt/error.hpp"
#include "smalt/frontend/kmeans.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

template <class T>
ArrayRef column(std::vector<T>& values) {
  return ArrayRef::host(values.data(), std::ssize(values), 1);
}

class KMeansTest : public DeviceTest {
 protected:
  KMeans from(const std::vector<double>& centres) const {
    return KMeans(
        {.clusters = std::ssize(centres), .initial_centres = [centres] { return centres; }},
        device_);
  }

  std::vector<float> rows_{0, 1, 2, 10, 11, 12};
};
SMALT_ON_EVERY_DEVICE(KMeansTest);

TEST_P(KMeansTest, FitsPredictsTransformsAndScores) {
  std::vector<float> weights{1, 1, 1, 2, 2, 2};
  std::vector<i32> labels(6);
  KMeans model = from({0, 1});
  const KMeansFit fit = model.fit(column(rows_), column(weights), column(labels));
  EXPECT_EQ(labels, (std::vector{0, 0, 0, 1, 1, 1}));
  EXPECT_EQ(fit.inertia, 6);
  EXPECT_EQ(fit.distinct_labels, 2);
  EXPECT_EQ(model.centres().load(1, 0), 11);
  EXPECT_EQ(model.score(column(rows_)), -4);

  std::vector<float> others{6, 7};
  labels.resize(2);
  model.predict(column(others), column(labels));
  EXPECT_EQ(labels, (std::vector{0, 1}));
  std::vector<float> distances(4);
  model.transform(column(others), ArrayRef::host(distances.data(), 2, 2));
  EXPECT_EQ(distances, (std::vector<float>{5, 5, 6, 4}));
}

TEST_P(KMeansTest, UsesArraysOnTheDeviceInPlace) {
  const Queue other = device_.create_queue();
  const Buffer<float> rows(queue_, rows_);
  const Buffer<i32> labels(other, 6);
  from({12, 0}).fit(ArrayRef::device(queue_, rows.data(), 6, 1), {},
                    ArrayRef::device(other, labels.data(), 6, 1));
  EXPECT_EQ(labels.to_host(), (std::vector{1, 1, 1, 0, 0, 0}));
}

// numpy.random.RandomState(0) begins 0.5488, 0.7152, 0.6028.
TEST_P(KMeansTest, ASeedGivesTheNumbersOfNumPy) {
  std::vector<float> rows(1000);
  KMeans model({.clusters = 3, .seeding = KMeansOptions::Seeding::random}, device_);
  EXPECT_EQ(model.seed(column(rows)), (std::vector<i64>{548, 715, 602}));
}

TEST_P(KMeansTest, SumsSurviveCancellation) {
  std::vector<float> rows{1e30F, 3, -1e30F, 5};
  KMeans model = from({0});
  model.fit(column(rows));
  EXPECT_EQ(model.centres().load(0, 0), 2);
}

// Rows in runs of equal values, so that late seeds repeat early ones and leave clusters empty.
class SplitKMeans : public DeviceTest {
 protected:
  static constexpr i64 kRows = 900;

  SplitKMeans() {
    for (i64 row = 0; row < kRows; ++row) {
      rows_[row] = std::pow(1.5, row / 200);
      weights_[row] = static_cast<double>(row % 3);
    }
  }

  static std::vector<double> centres_of(const KMeans& model) {
    const auto* values = static_cast<const double*>(model.centres().data);
    return {values, values + model.centres().rows};
  }

  std::vector<double> rows_ = std::vector<double>(kRows);
  std::vector<double> weights_ = std::vector<double>(kRows);
  KMeansOptions options_{.clusters = 6, .starts = 2, .max_iterations = 3};
};
SMALT_ON_EVERY_DEVICE(SplitKMeans);

TEST_P(SplitKMeans, StreamedRowsGiveTheSameFit) {
  const auto fit = [&] {
    std::vector<i32> labels(kRows);
    const Buffer<i32> on_device(queue_, kRows);
    KMeans model(options_, device_);
    model.fit(column(rows_), column(weights_),
              ArrayRef::device(queue_, on_device.data(), kRows, 1));
    model.predict(column(rows_), column(labels));
    EXPECT_EQ(on_device.to_host(), labels);
    return std::pair(labels, centres_of(model));
  };
  const auto expected = fit();
  // The least budget depends on the device and on its threads. A refusal names it, as far as the
  // fit has come.
  std::string least = "1K";
  for (int refusals = 0; refusals < 4; ++refusals) {
    const ScopedVariable budget("SMALT_KMEANS_MEMORY", least);
    try {
      EXPECT_EQ(fit(), expected);
      return;
    } catch (const OutOfMemory& error) {
      const std::string message = error.what();
      least = concat(std::stoi(message.substr(message.find("need ") + 5)), 'K');
    }
  }
  FAIL() << "even " << least << " was refused";
}

TEST_P(SplitKMeans, RemoteBlocksGiveTheSameFit) {
  const kmeans::Input input{column(rows_), column(weights_)};
  const std::array blocks{kmeans::RemoteBlock::create(device_, input.slice(0, 333), 0),
                          kmeans::RemoteBlock::create(device_, input.slice(333, 567), 333)};
  const auto ask = [&](const std::string& request, const std::vector<i64>& asked) {
    std::vector<std::string> replies;
    replies.reserve(asked.size());
    for (const i64 block : asked) replies.push_back(blocks.at(block)->answer(request));
    EXPECT_TRUE(throws<std::runtime_error>(
        [&] { blocks[0]->answer(request.substr(0, request.size() - 1)); }, "cut short"));
    return kmeans::merge_replies(replies);
  };
  KMeans remote(options_, device_);
  KMeans local(options_, device_);
  kmeans::fit_remote({{333, 567}, 1, DType::float64, true, ask}, options_, remote);
  local.fit(input.rows, input.weights);
  EXPECT_EQ(centres_of(remote), centres_of(local));
}

TEST_P(SplitKMeans, ABlockThatIsNotAsDeclaredIsRefused) {
  const auto fit = [&](const kmeans::Input& input) {
    const auto block = kmeans::RemoteBlock::create(device_, input, 0);
    const auto ask = [&](const std::string& request, const auto&) {
      return block->answer(request);
    };
    KMeans model(options_, device_);
    kmeans::fit_remote({{300}, 2, DType::float64, false, ask}, options_, model);
  };
  const auto rows = [&](i64 count, i64 columns) {
    return ArrayRef::host(rows_.data(), count, columns);
  };
  std::vector<float> narrow(600);
  using std::invalid_argument;
  EXPECT_TRUE(throws<invalid_argument>([&] { fit({rows(300, 3)}); }, "has 3 columns"));
  EXPECT_TRUE(throws<invalid_argument>([&] { fit({ArrayRef::host(narrow.data(), 300, 2)}); },
                                       "2 columns in float32"));
  EXPECT_TRUE(throws<invalid_argument>([&] { fit({rows(300, 2), rows(300, 1)}); }, "with weights"));
  EXPECT_TRUE(throws<invalid_argument>([&] { fit({rows(301, 2)}); }, "have 301 rows"));
  EXPECT_TRUE(throws<invalid_argument>([&] { fit({rows(10, 2)}); }, "have 10 rows"));
}

TEST_P(SplitKMeans, AMessageOfTheWrongSizeIsRefused) {
  const auto block = kmeans::RemoteBlock::create(device_, {ArrayRef::host(rows_.data(), 60, 2)}, 0);
  options_ = {.clusters = 2, .max_iterations = 1};
  std::vector<std::string> requests;
  std::function<void(kmeans::Reply<double>&)> spoil = [](auto&) {};
  const auto ask = [&](const std::string& request, const auto&) {
    requests.push_back(request);
    const std::string answer = block->answer(request);
    std::string_view bytes = answer;
    const kmeans::Heading heading = kmeans::decode_heading(bytes);
    auto reply = kmeans::decode<kmeans::Reply<double>>(bytes);
    spoil(reply);
    return encode(heading, reply);
  };
  KMeans model(options_, device_);
  const auto fit = [&] {
    kmeans::fit_remote({{60}, 2, DType::float64, false, ask}, options_, model);
  };
  fit();

  for (const std::string& sound : requests) {
    std::string_view bytes = sound;
    const kmeans::Heading heading = kmeans::decode_heading(bytes);
    auto request = kmeans::decode<kmeans::Request<double>>(bytes);
    for (auto* values :
         {&request.centres.values, &request.previous.values, &request.seeds.values,
          &request.candidates, &request.units.origin, &request.survey_options.origin}) {
      values->push_back(0);
      EXPECT_TRUE(throws<std::runtime_error>([&] { block->answer(encode(heading, request)); },
                                             "do not match"));
      values->pop_back();
    }
    EXPECT_TRUE(throws<std::runtime_error>([&] { block->answer(sound + ' '); }, "too long"));
  }
  for (const auto& change :
       std::vector<decltype(spoil)>{[](auto& reply) { reply.stats.emplace_back(); },
                                    [](auto& reply) { reply.words.push_back(0); },
                                    [](auto& reply) { reply.totals.push_back(0); },
                                    [](auto& reply) { reply.values.push_back(0); },
                                    [](auto& reply) { reply.found.emplace_back(); },
                                    [](auto& reply) { reply.pairs.push_back({2, 0}); },
                                    [](auto& reply) { reply.found.back().slot = 99; }}) {
    spoil = change;
    EXPECT_TRUE(throws<std::runtime_error>(fit, "a message of a distributed KMeans fit"));
  }
}

TEST_P(KMeansTest, BadInputIsNamedAndLosesNothing) {
  using std::invalid_argument;
  EXPECT_TRUE(throws<invalid_argument>([&] { KMeans({.clusters = 0}, device_); }, "clusters is 0"));
  KMeans model = from({0, 12});
  EXPECT_TRUE(throws<std::runtime_error>([&] { model.score(column(rows_)); }, "call fit"));
  model.fit(column(rows_));

  std::vector<i32> integers(6);
  std::vector<float> one(1);
  std::vector<float> bad{0, NAN};
  EXPECT_TRUE(throws<TypeError>([&] { model.fit(column(integers)); }, "int32"));
  EXPECT_TRUE(throws<invalid_argument>([&] { model.fit(column(one)); }, "n_samples=1"));
  EXPECT_TRUE(throws<invalid_argument>([&] { model.fit(column(bad)); }, "NaN"));
  EXPECT_TRUE(throws<invalid_argument>([&] { model.fit(column(rows_), column(one)); }, "6 x 1"));
  EXPECT_TRUE(
      throws<invalid_argument>([&] { model.predict(column(one), column(integers)); }, "labels"));
  EXPECT_TRUE(throws<invalid_argument>([&] { from({0, 1e300}).fit(column(rows_)); }, "finite"));
  EXPECT_EQ(model.score(column(rows_)), -4);
}

}  // namespace
}  // namespace smalt::testing
