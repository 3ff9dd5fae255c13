// What a framework's device needs of the runtime, beyond the public interface.
#pragma once

#include <cstdint>
#include <string>

#include "smalt/queue.hpp"

namespace smalt::tensor {

// Lets the device's cache of freed memory grow, since a training step frees nearly all it uses.
SMALT_API void keep_freed_memory(Device device);

// A new queue, kept for good, and the handle by which Device::adopt_queue finds it.
SMALT_API std::uintptr_t create_stream(Device device);

// The extension of a device whose queues can `copy` to and from page-locked host memory.
class PageLocking {
 public:
  static constexpr const char* kName = "smalt::tensor::PageLocking";

  virtual ~PageLocking() = default;
  // Null when no more can be locked.
  virtual void* allocate_locked(i64 bytes) = 0;
  virtual void unlock(void* block) noexcept = 0;
  // Whoever locked it.
  virtual bool is_locked(const void* address) const = 0;
};

// Counts, in every profiler, an operator that the framework had to run itself.
SMALT_API void count_fallback(const std::string& name, Device device, double seconds);

}  // namespace smalt::tensor
