// A device's cache of freed blocks.
#pragma once

#include <atomic>
#include <map>
#include <utility>
#include <vector>

#include "runtime/fork_safe_mutex.hpp"
#include "smalt/backend/backend.hpp"

namespace smalt::detail {

struct QueueState;

// Blocks are kept by queue and size class. A queue runs in order, so its next user of a block
// cannot overtake the last one, and reuse needs no event.
class Allocator {
 public:
  explicit Allocator(backend::Device& device) : device_(device) {}

  // Throws OutOfMemory if the device is still full after the cache has been emptied.
  void* allocate(const QueueState* queue, i64 bytes);
  void free(const QueueState* queue, void* block, i64 bytes) noexcept;

  // Gives back one queue's cached blocks, or all of them.
  void release(const QueueState* queue = nullptr) noexcept;

  MemoryStats stats();
  void reset_peak();
  void lift_cache_limit() { unlimited_ = true; }

 private:
  using Shelf = std::pair<const QueueState*, i64>;

  i64 block_size(i64 bytes) const;
  void* take_cached(Shelf shelf);
  void* take_new(i64 size);

  backend::Device& device_;
  ForkSafeMutex mutex_;
  std::map<Shelf, std::vector<void*>> cached_;
  MemoryStats stats_;
  std::atomic<bool> unlimited_ = false;
};

// For a front end that frees and allocates most of its memory every step. The cache may then fill
// the device, and is still emptied before an allocation fails.
SMALT_API void cache_without_limit(Device device);

}  // namespace smalt::detail
