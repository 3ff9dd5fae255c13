#include "smalt/device.hpp"

#include <algorithm>

#include "runtime/discovery.hpp"
#include "runtime/state.hpp"
#include "smalt/settings.hpp"

namespace smalt {
namespace {

// Unlike a thread's id, never used again.
u64 thread_number() {
  static std::atomic<u64> threads = 0;
  thread_local const u64 number = ++threads;
  return number;
}

// Nobody tells us when a caller's stream dies, so past a bound the one unused for longest goes.
std::shared_ptr<detail::QueueState> forget_a_stream(detail::DeviceState& device) {
  constexpr std::size_t kRemembered = 160;  // PyTorch's pools hold up to 128.
  if (device.adopted.size() < kRemembered) return nullptr;
  const auto age = [&](const auto& entry) {
    const auto& queue = entry.second;
    return queue->is_lasting || queue.use_count() > 1 ? 0
                                                      : 1 + device.adoptions - queue->last_adoption;
  };
  const auto oldest = std::ranges::max_element(device.adopted, {}, age);
  return age(*oldest) == 0 ? nullptr : std::move(device.adopted.extract(oldest).mapped());
}

}  // namespace

Device::Device(std::string_view name, DeviceNeeds needs)
    : state_(&detail::select_device(name, needs)) {}

const DeviceInfo& Device::info() const { return backend().info(); }

backend::Device& Device::backend() const { return *state_->backend; }

Queue Device::queue() const { return adopt_queue(0); }

Queue Device::create_queue() const {
  return Queue(std::make_shared<detail::QueueState>(*state_, backend().create_queue(), true));
}

// One state for each stream, so that its cached memory outlasts a call.
Queue Device::adopt_queue(std::uintptr_t native_stream) const {
  const detail::DeviceState::StreamKey key(
      native_stream, backend().is_per_thread(native_stream) ? thread_number() : 0);
  std::shared_ptr<detail::QueueState> forgotten;  // Dies after the lock is gone.
  const std::scoped_lock lock(state_->mutex);
  auto found = state_->adopted.find(key);
  if (found == state_->adopted.end()) {
    auto queue = std::make_shared<detail::QueueState>(*state_, backend().adopt_queue(native_stream),
                                                      native_stream == 0);
    forgotten = forget_a_stream(*state_);
    found = state_->adopted.emplace(key, std::move(queue)).first;
  }
  found->second->last_adoption = ++state_->adoptions;
  return Queue(found->second);
}

MemoryStats Device::memory() const { return state_->allocator.stats(); }

void Device::reset_peak_memory() const { state_->allocator.reset_peak(); }

i64 Device::available_memory() const { return state_->allocator.available(); }

void Device::release_cached_memory() const { state_->allocator.release(); }

void Device::trim_cached_memory() const { state_->allocator.trim(); }

void* Device::find_extension(std::string_view interface) const {
  return backend().extension(interface);
}

bool Device::portable_only() { return settings().portable.get(); }

}  // namespace smalt
