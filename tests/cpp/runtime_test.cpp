// Buffers, queues and staging, on every device.
#include <numeric>
#include <thread>

#include "kernels/nn/step.hpp"
#include "runtime/jit/rehearsal.hpp"
#include "smalt/array.hpp"
#include "smalt/backend/backend.hpp"
#include "smalt/error.hpp"
#include "smalt/graph.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

using Runtime = DeviceTest;
SMALT_ON_EVERY_DEVICE(Runtime);

std::vector<int> counting(std::size_t size) {
  std::vector<int> values(size);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

TEST_P(Runtime, BuffersRoundTripAtAnySize) {
  // The largest passes through every chunk of a GPU's staging ring more than once.
  const std::size_t largest = device_.info().kind == DeviceKind::gpu ? 20'000'003 : 600'001;
  for (const std::size_t size : {std::size_t{0}, std::size_t{1}, std::size_t{1000}, largest}) {
    std::vector<int> host = counting(size);
    const Buffer<int> first(queue_, host);
    std::ranges::fill(host, -1);  // The upload has finished with it.
    const Buffer<int> second(queue_, first.size());
    queue_.copy(second.data(), first.data(), first.bytes());
    EXPECT_TRUE(second.to_host() == counting(size)) << size;
  }
}

TEST_P(Runtime, ZerosAreZeroEvenInAReusedBlock) {
  {
    const Buffer<int> dirty(queue_, counting(100));
  }
  EXPECT_EQ(Buffer<int>::zeros(queue_, 100).to_host(), std::vector<int>(100));
}

TEST_P(Runtime, ARehearsalLaunchesNothingAndEndsEvenIfItsWorkThrows) {
  const auto status = Buffer<i64>::zeros(queue_, nn::kStatusSlots);
  const auto step = [&] { queue_.launch(nn::FinishStep{status.view()}, {.group_size = 1}); };
  rehearse(queue_, [&] { Rehearsals{}.run(queue_, 0, step); });
  EXPECT_THROW(rehearse(queue_, [] { throw std::invalid_argument("stop"); }),
               std::invalid_argument);
  EXPECT_EQ(status.to_host()[nn::kStepsDone], 0);
  Rehearsals{}.run(queue_, 0, step);
  EXPECT_EQ(status.to_host()[nn::kStepsDone], 1);
  rehearse(device_.create_queue(), step);  // Other queues are not part of it.
  EXPECT_EQ(status.to_host()[nn::kStepsDone], 2);
}

TEST_P(Runtime, AGraphRepeatsLaunchesCopiesAndFillsOnBuffersThatAreGone) {
  const Buffer<i64> result(queue_, 2);
  std::optional status = Buffer<i64>::zeros(queue_, nn::kStatusSlots);
  const Graph graph = queue_.record_graph([&] {
    queue_.launch(nn::FinishStep{status->view()}, {.group_size = 1});
    queue_.fill(result.data(), 0xff, result.bytes());
    queue_.copy(result.data(), status->data() + nn::kStepsDone, sizeof(i64));
  });
  status.reset();
  const auto litter = Buffer<i64>::zeros(queue_, nn::kStatusSlots);
  queue_.fill(result.data(), 0, result.bytes());
  graph();
  EXPECT_EQ(result.to_host(), (std::vector<i64>{3, -1}));
  EXPECT_TRUE(throws<std::runtime_error>([&] { queue_.record_graph([&] { result.to_host(); }); },
                                         "reads a result on the host"));
}

TEST_P(Runtime, AFreedBlockServesOnlyItsOwnQueue) {
  if (!device_.backend().caches_memory()) GTEST_SKIP() << "this device declines the cache";
  const void* freed = Buffer<float>(queue_, 5000).data();
  EXPECT_NE(Buffer<float>(device_.create_queue(), 5000).data(), freed);
  EXPECT_EQ(Buffer<float>(queue_, 4990).data(), freed);
  device_.release_cached_memory();
  EXPECT_EQ(device_.memory().cached, 0);
}

TEST_P(Runtime, AFullCacheMakesRoomForNewerBlocks) {
  if (!device_.backend().caches_memory()) GTEST_SKIP() << "this device declines the cache";
  const i64 older = device_.info().memory_bytes / 10;  // The cache holds an eighth.
  const i64 newer = older / 2;
  device_.release_cached_memory();
  for (const i64 bytes : {older, newer}) {
    const Buffer<u8> untouched(queue_, bytes);
  }
  EXPECT_GE(device_.memory().cached, newer);
  EXPECT_LT(device_.memory().cached, older);
  device_.release_cached_memory();
}

TEST_P(Runtime, RunningOutOfMemoryLeavesTheDeviceUsable) {
  const i64 before = device_.memory().in_use;
  EXPECT_TRUE(throws<OutOfMemory>([&] { Buffer<u8>(queue_, i64{1} << 46); }, device_.name()));
  EXPECT_THROW(Buffer<double>(queue_, i64{1} << 62), OutOfMemory);
  EXPECT_THROW(Buffer<u8>(queue_, -1), std::invalid_argument);
  EXPECT_EQ(device_.memory().in_use, before);
  EXPECT_EQ(Buffer<int>(queue_, counting(3)).to_host(), counting(3));
}

TEST_P(Runtime, AVisitingQueueSeesAndLeavesOrderedWork) {
  const Buffer<int> source(queue_, counting(1 << 18));
  const Buffer<int> target = Buffer<int>::zeros(queue_, source.size());
  const Queue guest = device_.create_queue();
  {
    const QueueVisit visit(queue_, guest);
    guest.copy(target.data(), source.data(), source.bytes());
  }
  EXPECT_TRUE(target.to_host() == counting(1 << 18));
}

TEST_P(Runtime, EventsFinishInOrder) {
  const Event first = queue_.record_timed();
  const Buffer<u8> work = Buffer<u8>::zeros(queue_, 1 << 20);
  EXPECT_GT(queue_.record_timed().seconds_since(first), 0);
  EXPECT_TRUE(first.done());
}

TEST_P(Runtime, OwnersAreReleasedOnceTheWorkIsDone) {
  const auto owner = std::make_shared<int>();
  for (int call = 0; call < 10; ++call) queue_.keep_alive(owner);
  queue_.synchronize();
  EXPECT_EQ(owner.use_count(), 1);
}

TEST_P(Runtime, LaterCallsReleaseOwnersWithoutASynchronization) {
  const auto owner = std::make_shared<int>();
  for (int call = 0; call < 10; ++call) queue_.keep_alive(owner);
  for (int call = 0; call < 2; ++call) {
    queue_.record().wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    queue_.keep_alive(nullptr);
  }
  EXPECT_EQ(owner.use_count(), 1);
}

TEST_P(Runtime, StridedHostArraysAreStagedBothWays) {
  const std::vector<int> source = counting(12);
  std::vector<int> target(12);
  const auto transposed = [](const ArrayRef& array) {
    return ArrayRef{array.matrix.transposed(), {}};
  };
  const auto in = StagedArray::input(queue_, transposed(ArrayRef::host(source.data(), 3, 4)), "x");
  const auto out =
      StagedArray::output(queue_, transposed(ArrayRef::host(target.data(), 3, 4)), "y");
  queue_.copy(out.matrix().data, in.matrix().data, 12 * sizeof(int));
  out.finish();
  EXPECT_EQ(target, source);
}

TEST_P(Runtime, ALaunchPastTheScratchpadIsRefused) {
  const Kernel kernel({.name = "greedy"});
  const LaunchShape shape{.scratch_bytes = device_.info().scratchpad_bytes + 1};
  EXPECT_TRUE(throws<std::invalid_argument>([&] { queue_.launch(kernel, 0, shape); }, "greedy"));
}

TEST(Devices, UnknownNamesListTheChoices) {
  EXPECT_TRUE(throws<std::invalid_argument>([] { Device("tpu"); }, "choose from auto, cpu"));
  EXPECT_TRUE(throws<std::invalid_argument>([] { Device("cpu:7"); }, "no device 'cpu:7'"));
  const ScopedVariable chosen("SMALT_DEVICE", "tpu");
  EXPECT_TRUE(throws<std::invalid_argument>([] { Device("auto"); }, "SMALT_DEVICE"));
}

}  // namespace
}  // namespace smalt::testing
