#include "smalt/device.hpp"

#include "runtime/discovery.hpp"
#include "runtime/state.hpp"
#include "smalt/backend/environment.hpp"

namespace smalt {

Device::Device(std::string_view name, DeviceNeeds needs)
    : state_(&detail::select_device(name, needs)) {}

const DeviceInfo& Device::info() const { return backend().info(); }

backend::Device& Device::backend() const { return *state_->backend; }

Queue Device::queue() const { return adopt_queue(0); }

Queue Device::create_queue() const {
  return Queue(std::make_shared<detail::QueueState>(*state_, backend().create_queue()));
}

// One state for each stream, kept for good, so that its cached memory outlasts a call.
Queue Device::adopt_queue(std::uintptr_t native_stream) const {
  const std::scoped_lock lock(state_->mutex);
  auto found = state_->adopted.find(native_stream);
  if (found == state_->adopted.end()) {
    Queue queue(
        std::make_shared<detail::QueueState>(*state_, backend().adopt_queue(native_stream)));
    found = state_->adopted.emplace(native_stream, std::move(queue)).first;
  }
  return found->second;
}

MemoryStats Device::memory() const { return state_->allocator.stats(); }

void Device::reset_peak_memory() const { state_->allocator.reset_peak(); }

void Device::release_cached_memory() const { state_->allocator.release(); }

void* Device::find_extension(std::string_view interface) const {
  return backend().extension(interface);
}

bool Device::portable_only() { return backend::environment_flag("SMALT_PORTABLE"); }

}  // namespace smalt
