// Pooled seeding on remote blocks, whose messages are checked like all others.
#include <random>

#include "kmeans/split/wire.hpp"
#include "smalt/frontend/kmeans.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

using Request = kmeans::Request<float>;
using Reply = kmeans::Reply<float>;

class RemotePools : public ::testing::Test {
 protected:
  static constexpr i64 kRows = 200;

  RemotePools() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (float& value : values_) value = static_cast<float>(random() % 1000);
  }

  // Seeds the rows as one block, and lets the two functions change the messages on their way.
  std::vector<i64> seed(const std::function<void(Request&)>& change_request,
                        const std::function<void(Reply&)>& change_reply) {
    const auto block = kmeans::RemoteBlock::create(cpu_, {rows()}, 0);
    const auto changed = [&]<class Message>(std::string_view bytes,
                                            const std::function<void(Message&)>& change) {
      const kmeans::Heading heading = kmeans::decode_heading(bytes);
      auto message = kmeans::decode<Message>(bytes);
      if (change) change(message);
      return encode(heading, message);
    };
    const auto ask = [&](const std::string& request, const auto&) {
      return changed(block->answer(changed(request, change_request)), change_reply);
    };
    KMeans model(options_, cpu_);
    return kmeans::seed_remote({{kRows}, 2, DType::float32, false, ask}, options_, model);
  }

  ArrayRef rows() { return ArrayRef::host(values_.data(), kRows, 2); }

  Device cpu_{"cpu"};
  KMeansOptions options_{.clusters = 12, .pooled = true};
  std::vector<float> values_ = std::vector<float>(2 * kRows);
};

TEST_F(RemotePools, GiveTheSeedsOfRowsInMemory) {
  EXPECT_EQ(seed({}, {}), KMeans(options_, cpu_).seed(rows()));
}

TEST_F(RemotePools, RefuseRequestsThatDoNotFitThePool) {
  const auto first = [](auto& values, auto change) {
    if (!values.empty()) change(values.front());
  };
  for (const auto& change : std::vector<std::function<void(Request&)>>{
           [](auto& request) { request.pool.candidates.push_back(0); },
           [](auto& request) { request.pool.seeds.push_back(0); },
           [](auto& request) { request.pool.drawn.emplace_back(); },
           [](auto& request) { request.pool.width = 0; },
           [](auto& request) { request.pool.unit = 1 << 30; },
           [&](auto& request) { first(request.pool.script, [](i32& one) { one = 200; }); },
           [&](auto& request) { first(request.pool.kept, [](i32& one) { one = 200; }); },
           [&](auto& request) {
             first(request.pool.targets, [](auto& one) { one.offset = ~u64{0}; });
           }}) {
    EXPECT_TRUE(
        throws<std::runtime_error>([&] { seed(change, {}); }, "a message of a distributed"));
  }
}

TEST_F(RemotePools, RefuseRepliesThatDoNotFitTheRequest) {
  for (const auto& change : std::vector<std::function<void(Reply&)>>{
           [](auto& reply) { reply.pool.potentials.clear(); },
           [](auto& reply) { reply.pool.drawn.clear(); },
           [](auto& reply) { reply.pool.rejections.clear(); }}) {
    EXPECT_TRUE(
        throws<std::runtime_error>([&] { seed({}, change); }, "a message of a distributed"));
  }
  EXPECT_TRUE(
      throws<std::runtime_error>([&] { seed({}, [](Reply& reply) { reply.pool.is_stale = 1; }); },
                                 "did not take in the seeds"));
}

}  // namespace
}  // namespace smalt::testing
