// What the runtime does for any asynchronous device, on an imitation whose work ends when told to.
#include <atomic>
#include <random>
#include <thread>

#include "runtime/state.hpp"
#include "smalt/backend/immediate_queue.hpp"
#include "smalt/buffer.hpp"
#include "support.hpp"
#include "tensor/runtime.hpp"

namespace smalt::testing {
namespace {

constexpr i64 kMiB = 1 << 20;
constexpr std::uintptr_t kPerThread = 2;

class Gpu final : public backend::Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  // The addresses are never followed.
  void* allocate(i64 /*bytes*/) override { return reinterpret_cast<void*>(256 * ++allocations); }
  void free(void* /*block*/) noexcept override {}
  i64 free_memory() override { return 100 * kMiB; }
  std::unique_ptr<backend::Queue> create_queue() override { return std::make_unique<Stream>(this); }
  std::unique_ptr<backend::Queue> adopt_queue(std::uintptr_t /*stream*/) override {
    return create_queue();
  }
  bool is_per_thread(std::uintptr_t stream) const override { return stream == kPerThread; }
  void* load(const KernelSource& /*kernel*/) override { return this; }

  std::atomic<bool> busy = false;
  std::atomic<i64> allocations = 0;
  std::atomic<int> streams = 0;

 private:
  struct Mark final : backend::Event {
    explicit Mark(Gpu* owner) : gpu(owner) {}
    bool done() override { return !gpu->busy; }
    void wait() override {}
    double seconds_since(backend::Event& /*earlier*/) override { return 0; }
    Gpu* gpu;
  };

  struct Stream final : backend::ImmediateQueue {
    explicit Stream(Gpu* owner) : gpu(owner) { ++gpu->streams; }
    ~Stream() override { --gpu->streams; }
    void launch(const backend::Launch& /*launch*/) override {}
    std::shared_ptr<backend::Event> record(bool /*timed*/) override {
      return std::make_shared<Mark>(gpu);
    }
    Gpu* gpu;
  };

  DeviceInfo info_{.name = "imitation",
                   .kind = DeviceKind::gpu,
                   .memory_bytes = i64{80} << 30,
                   .throughput = Throughput::of_a_gpu()};
};

class ImitatedGpu : public ::testing::Test {
 protected:
  // Devices last as long as the process.
  static detail::DeviceState& make_state() {
    static auto* const states = new std::list<detail::DeviceState>;
    return states->emplace_back(std::make_unique<Gpu>(), 0);
  }

  Device device_{make_state()};
  Gpu& gpu_ = dynamic_cast<Gpu&>(device_.backend());
};

TEST_F(ImitatedGpu, OwnersAreReleasedWithNoFurtherCall) {
  for (const std::uintptr_t stream : {0, 7}) {
    const auto owner = std::make_shared<int>();
    gpu_.busy = true;
    for (int call = 0; call < 10; ++call) device_.adopt_queue(stream).keep_alive(owner);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_EQ(owner.use_count(), 11);
    gpu_.busy = false;
    for (int wait = 0; wait < 60'000 && owner.use_count() > 1; ++wait) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_EQ(owner.use_count(), 1);
  }
}

TEST_F(ImitatedGpu, APerThreadHandleIsAQueueForEachThread) {
  const Queue mine = device_.adopt_queue(kPerThread);
  const Queue shared = device_.adopt_queue(7);
  std::thread([&] {
    EXPECT_NE(device_.adopt_queue(kPerThread), mine);
    EXPECT_EQ(device_.adopt_queue(7), shared);
  }).join();
  EXPECT_EQ(device_.adopt_queue(kPerThread), mine);
}

TEST_F(ImitatedGpu, StreamsThatAreNeverSeenAgainHoldLittle) {
  const Queue kept = device_.adopt_queue(7);
  for (std::uintptr_t stream = 100; stream < 1100; ++stream) {
    const Buffer<u8> scratch(device_.adopt_queue(stream), 20 * kMiB);
  }
  EXPECT_LE(device_.memory().cached, 256 * kMiB);
  EXPECT_LE(gpu_.streams, 160);
  EXPECT_EQ(device_.adopt_queue(7), kept);
}

TEST_F(ImitatedGpu, AFrameworksVaryingStepsSettleWithinTwiceTheirPeak) {
  tensor::keep_freed_memory(device_);
  const Queue queue = device_.queue();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  i64 early_allocations = 0;
  for (int step = 0; step < 400; ++step) {
    const i64 batch = 100 + static_cast<i64>(random() % 2000);
    std::vector<Buffer<float>> saved;
    for (const i64 width : {8, 4096, 4096, 1024, 2048, 256, 10}) {
      const Buffer<float> temporary(queue, batch * width / 3);
      saved.emplace_back(queue, batch * width);
      const MemoryStats held = device_.memory();
      ASSERT_LE(held.in_use + held.cached,
                std::max(2 * held.peak_in_use, held.peak_in_use + 4 * kMiB));
    }
    if (step == 199) early_allocations = gpu_.allocations;
  }
  EXPECT_LE(gpu_.allocations - early_allocations, 20);  // Of 2800 requests.
}

TEST_F(ImitatedGpu, IdleMemoryIsAvailableAndIsTrimmed) {
  {
    std::vector<Buffer<u8>> job;
    job.reserve(8);
    for (int part = 0; part < 8; ++part) job.emplace_back(device_.queue(), 128 * kMiB);
  }
  EXPECT_EQ(device_.available_memory(), (100 + 1024) * kMiB);
  device_.trim_cached_memory();
  EXPECT_EQ(device_.memory().cached, 256 * kMiB);
}

}  // namespace
}  // namespace smalt::testing
