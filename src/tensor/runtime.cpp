#include "tensor/runtime.hpp"

#include "runtime/profile.hpp"
#include "runtime/state.hpp"

namespace smalt::tensor {

void keep_freed_memory(Device device) { device.state().allocator.serve_a_framework(); }

// The handle is an address of our own, so no native stream can equal it.
std::uintptr_t create_stream(Device device) {
  const Queue queue = device.create_queue();
  const auto handle = reinterpret_cast<std::uintptr_t>(&queue.state());
  const std::scoped_lock lock(device.state().mutex);
  device.state().adopted[{handle, 0}] = queue.state().shared_from_this();
  return handle;
}

void count_fallback(const std::string& name, Device device, double seconds) {
  detail::profile_fallback(name, device.name(), seconds);
}

}  // namespace smalt::tensor
