// The device as PyTorch sees it: streams, events, memory and generators.
#include "device.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "idioms.hpp"
#include "smalt/graph.hpp"
#include "tensor/cuda_streams.hpp"

namespace smalt::shim {
namespace {

class Philox final : public c10::GeneratorImpl {
 public:
  explicit Philox(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  RandomStream& stream() { return stream_; }

  void set_current_seed(u64 seed) override { move_to({seed, 0}); }
  u64 current_seed() const override { return stream_.seed; }
  void set_offset(u64 offset) override { move_to({stream_.seed, offset}); }
  u64 get_offset() const override { return stream_.first_block; }
  u64 seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return stream_.seed;
  }

  // Checkpoints hold this state, so its 16 bytes keep their meaning.
  void set_state(const c10::TensorImpl& state) override {
    TORCH_CHECK(state.is_cpu() && state.dtype() == at::kByte && state.is_contiguous() &&
                    state.numel() == sizeof stream_,
                "a smalt generator's state is 16 bytes on the CPU, from get_state()");
    RandomStream stream{};
    std::memcpy(&stream, state.data(), sizeof stream);
    move_to(stream);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof stream_}, at::kByte);
    std::memcpy(state.data_ptr(), &stream_, sizeof stream_);
    return state.getIntrusivePtr();
  }

 private:
  void move_to(RandomStream stream) {
    Recorder::refuse("it sets a generator's state; do that between replays");
    stream_ = stream;
  }

  Philox* clone_impl() const override {
    auto* copy = new Philox(device());
    copy->stream_ = stream_;
    return copy;
  }

  RandomStream stream_{c10::default_rng_seed_val, 0};
};

// Of the tensors' storages, or of the bytes that they asked for.
class Tally {
 public:
  void add(i64 amount) {
    const i64 current = (added_ += amount) - removed_;
    if (current > peak_) peak_ = current;
  }
  void remove(i64 amount) { removed_ += amount; }
  void reset_peak() { peak_ = added_ - removed_; }
  void reset_totals() {
    added_before_ = added_.load();
    removed_before_ = removed_.load();
  }

  c10::CachingAllocator::Stat read() const {
    return {added_ - removed_, peak_, added_ - added_before_, removed_ - removed_before_};
  }

 private:
  std::atomic<i64> added_ = 0;
  std::atomic<i64> removed_ = 0;
  std::atomic<i64> peak_ = 0;
  std::atomic<i64> added_before_ = 0;
  std::atomic<i64> removed_before_ = 0;
};

struct Slot {
  Slot(Device behind, c10::Device place)
      : device(behind), place(place), generator(at::make_generator<Philox>(place)) {}

  Device device;
  c10::Device place;
  at::Generator generator;
  std::atomic<const Queue*> default_queue = nullptr;  // Found on first use, and then kept.
  // New streams come from a pool, as CUDA's do, since nothing says when one is finished with.
  std::vector<c10::StreamId> streams;
  std::size_t streams_given = 0;
  bool used = false;
  std::atomic<i64> peak_reserved = 0;
  std::atomic<i64> failures = 0;
  Tally storages;
  Tally requested_bytes;
};

// Never destroyed: tensors may outlive every static object.
std::vector<Slot*>& slots = *new std::vector<Slot*>;
std::mutex slots_mutex;  // Guards the streams.

thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, Kernel::kMaxDevices> current_streams{};

Slot& slot_at(c10::DeviceIndex index) {
  if (index < 0) index = current_index;
  TORCH_CHECK(index < std::ssize(slots), "there is no device smalt:", int{index},
              "; the last is smalt:", slots.size() - 1, ", and `smalt devices` lists them");
  return *slots[index];
}

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, slot_at(device.index()).place, id);
}

// Every operator asks, nearly always for the default stream, so that takes no lock.
Queue queue_on(Slot& slot, c10::StreamId id) {
  if (id != 0) return slot.device.adopt_queue(id);
  if (slot.default_queue == nullptr) slot.default_queue = new Queue(slot.device.queue());
  return *slot.default_queue;
}

Queue queue_of(const c10::Stream& stream) {
  return queue_on(slot_at(stream.device_index()), stream.id());
}

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    Slot& slot = slot_at(current_index);
    if (bytes == 0) return {nullptr, slot.place};
    if (!std::exchange(slot.used, true)) keep_freed_memory(slot.device);
    const Queue queue = current_queue(slot.place);
    const auto size = static_cast<i64>(bytes);
    try {
      auto* block = new Allocation{slot, queue, Buffer<u8>(queue, size)};
      slot.storages.add(1);
      slot.requested_bytes.add(size);
      // Small blocks hardly move the peak, and are most of the calls.
      if (bytes >= 1 << 20) peak_reserved(slot);
      tell_profiler(*block, size);
      return {block->memory.data(), block, release, slot.place};
    } catch (const OutOfMemory& error) {
      ++slot.failures;
      const MemoryStats memory = slot.device.memory();
      c10::reportOutOfMemoryToProfiler(size, memory.in_use, memory.in_use + memory.cached,
                                       slot.place);
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    current_queue({kDeviceType, current_index}).copy(to, from, static_cast<i64>(bytes));
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    if (memory.get_deleter() != release) return;
    Allocation& block = *static_cast<Allocation*>(memory.get_context());
    const Queue guest = queue_of(stream);
    const std::scoped_lock lock(slots_mutex);
    if (guest != block.home && std::ranges::count(block.guests, guest) == 0)
      block.guests.push_back(guest);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Slot& slot = slot_at(index);
    const MemoryStats memory = slot.device.memory();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = stats.active[0] = slot.storages.read();
    const auto requested = stats.requested_bytes[0] = slot.requested_bytes.read();
    stats.allocated_bytes[0] = stats.active_bytes[0] = {memory.in_use, memory.peak_in_use,
                                                        requested.allocated, requested.freed};
    stats.reserved_bytes[0] = {memory.in_use + memory.cached, peak_reserved(slot)};
    stats.num_ooms = slot.failures;
    return stats;
  }

  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex index) override {
    return {device_at(index).available_memory(), device_at(index).info().memory_bytes};
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (Slot* slot : slots) {
      peak_reserved(*slot);
      slot->device.release_cached_memory();
    }
    empty_pinned_cache();
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    Slot& slot = slot_at(index);
    slot.failures = 0;
    slot.storages.reset_totals();
    slot.requested_bytes.reset_totals();
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    Slot& slot = slot_at(index);
    slot.device.reset_peak_memory();
    slot.peak_reserved = 0;
    slot.storages.reset_peak();
    slot.requested_bytes.reset_peak();
  }

 private:
  struct Allocation {
    Slot& slot;
    Queue home;
    Buffer<u8> memory;
    std::vector<Queue> guests;
  };

  // Brings it up to date.
  static i64 peak_reserved(Slot& slot) {
    const MemoryStats memory = slot.device.memory();
    return slot.peak_reserved = std::max(
               {slot.peak_reserved.load(), memory.peak_in_use, memory.in_use + memory.cached});
  }

  static void tell_profiler(const Allocation& block, i64 change) {
    if (!c10::memoryProfilingEnabled()) return;
    const MemoryStats memory = block.slot.device.memory();
    c10::reportMemoryUsageToProfiler(block.memory.data(), change,
                                     block.slot.requested_bytes.read().current,
                                     memory.in_use + memory.cached, block.slot.place);
  }

  // Only the home queue reuses the memory, so it must first wait for the others that used it.
  static void release(void* context) {
    const std::unique_ptr<Allocation> block(static_cast<Allocation*>(context));
    block->slot.storages.remove(1);
    block->slot.requested_bytes.remove(block->memory.bytes());
    tell_profiler(*block, -block->memory.bytes());
    try {
      for (const Queue& guest : block->guests) block->home.wait(guest.record());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call reports it.
    }
  }
};
CachingAllocator& allocator = *new CachingAllocator;

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(slots.size());
  }
  c10::Device getDevice() const override { return {kDeviceType, current_index}; }
  void setDevice(c10::Device device) const override {
    current_index = slot_at(device.index()).place.index();
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < deviceCount()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::DeviceCapability getDeviceCapability(c10::Device device) const override {
    c10::DeviceCapability capability;
    u64 bits = 0;
    for (int type = 0; type < c10::NumScalarTypes; ++type) {
      const std::optional<DType> dtype = dtype_for(static_cast<ScalarType>(type));
      const bool usable = dtype != DType::float64 || device_at(device.index()).info().has_float64;
      bits |= u64{dtype && usable} << type;
    }
    capability.capability_data.capability_bits = bits;
    return capability;
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_streams[getDefaultStream(device).device_index()]);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    constexpr std::size_t kPoolSize = 32;
    Slot& slot = slot_at(device.index());
    const std::scoped_lock lock(slots_mutex);
    if (slot.streams.size() < kPoolSize)
      slot.streams.push_back(static_cast<c10::StreamId>(create_stream(slot.device)));
    return stream_on(device, slot.streams[slot.streams_given++ % kPoolSize]);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    const Queue queue = queue_of(stream);
    const auto* cuda = queue.device().extension<CudaStreams>();
    return cuda != nullptr ? reinterpret_cast<void*>(cuda->handle(queue)) : nullptr;
  }
  bool queryStream(const c10::Stream& stream) const override {
    return queue_of(stream).record().done();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    queue_of(stream).synchronize();
    raise_faults_of(device_at(stream.device_index()));
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    const Slot& slot = slot_at(index);
    std::unique_lock lock(slots_mutex);
    const std::vector<c10::StreamId> streams = slot.streams;
    lock.unlock();
    for (const c10::StreamId id : streams) slot.device.adopt_queue(id).synchronize();
    slot.device.queue().synchronize();
    raise_faults_of(slot.device);
  }
  // NOLINTNEXTLINE(readability-identifier-naming): later PyTorch versions call it.
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const {
    Recorded done{queue_of(source).record(), device_at(source.device_index())};
    block(&done, waiter);
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    allocator.recordStream(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    const Queue queue = queue_of(stream);
    auto* recorded = new Recorded{
        flag == c10::EventFlag::PYTORCH_DEFAULT ? queue.record() : queue.record_timed(),
        queue.device()};
    destroyEvent(std::exchange(*event, recorded), index);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Recorded*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    const Queue queue = queue_of(stream);
    queue.device() == of(event).device ? queue.wait(of(event).event) : of(event).event.wait();
  }
  bool queryEvent(void* event) const override { return event == nullptr || of(event).event.done(); }
  void synchronizeEvent(void* event) const override {
    if (event == nullptr) return;
    of(event).event.wait();
    raise_faults_of(of(event).device);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(first != nullptr && second != nullptr && of(first).device == of(second).device,
                "both events must have been recorded, on one device");
    return 1e3 * of(second).event.seconds_since(of(first).event);
  }

 private:
  struct Recorded {
    Event event;
    Device device;
  };
  static const Recorded& of(void* event) { return *static_cast<Recorded*>(event); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return slot_at(index).used; }
  c10::DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(c10::DeviceIndex index) const override {
    Guard().setDevice({kDeviceType, index});
  }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return Guard().exchangeDevice({kDeviceType, index}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return slot_at(index).generator;
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Philox>(slot_at(index).place);
  }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr memory = allocator.allocate(bytes);
    allocator.copy_data(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

// A backward pass that holds no Python object, and does not start the device.
void empty_backward(Call& call) {
  const c10::InferenceMode ordinary(false);
  const at::Tensor leaf = empty_on(call.device(), {0}, at::kFloat);
  leaf.set_requires_grad(true).view({0}).backward(leaf.detach());
}

const Operators kDeviceOperators{
    {"smalt_device::default_generator",
     [](Call& call) { call.give(slot_at(call.device().index()).generator); }},
    {"smalt_device::empty_backward", empty_backward},
    {"smalt_device::has_allocated",
     [](Call& call) { call.give(slot_at(call.device().index()).used); }},
    {"record_stream.",
     [](Call& call) {
       allocator.recordStream(call.tensor().storage().data_ptr(), call["s"].toStream());
     },
     Takes::anything},
};

}  // namespace

Device device_at(c10::DeviceIndex index) { return slot_at(index).device; }

Queue current_queue(c10::Device device) {
  Slot& slot = slot_at(device.index());
  return queue_on(slot, current_streams[slot.place.index()]);
}

void with_random_stream(const c10::IValue& generator, c10::Device device,
                        const std::function<void(RandomStream&)>& body) {
  at::Generator chosen =
      generator.isNone() ? slot_at(device.index()).generator : generator.toGenerator();
  TORCH_CHECK(chosen.device().type() == kDeviceType,
              "Expected a 'smalt' device type for generator but found '", chosen.device().type(),
              "'");
  if (Recorder* recorder = Recorder::current()) {
    recorder->hold(std::make_shared<at::Generator>(chosen));
  }
  const std::scoped_lock lock(chosen.mutex());
  body(chosen.get<Philox>()->stream());
}

// A seed would not do, since the Mersenne Twister takes only 32 bits of one.
at::Generator host_generator(const c10::IValue& generator, c10::Device device) {
  at::mt19937 engine;
  at::mt19937_data_pod data = engine.data();
  with_random_stream(generator, device, [&](RandomStream& stream) {
    for (std::size_t i = 0; i < data.state_.size(); i += 4) {
      std::ranges::copy(PhiloxBlock(stream.seed, stream.first_block++).word, &data.state_.at(i));
    }
  });
  engine.set_data(data);
  at::Generator host = at::detail::createCPUGenerator();
  host.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return host;
}

at::Tensor empty_on(c10::Device device, const Dims& sizes, ScalarType dtype) {
  c10::OptionalDeviceGuard guard;
  if (device.index() != current_index) guard.reset_device(device);
  return at::detail::empty_generic(sizes_of(sizes), &allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype,
                                   std::nullopt);
}

void install_device(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const c10::Device device(kDeviceType, static_cast<c10::DeviceIndex>(slots.size()));
    slots.push_back(new Slot(Device(name), device));
  }
  c10::SetAllocator(kDeviceType, &allocator);
  const c10::impl::DeviceGuardImplRegistrar registrar(kDeviceType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  install_pinned_memory();
  install_profiler();
}

}  // namespace smalt::shim
