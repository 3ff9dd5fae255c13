#include "runtime/allocator.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "runtime/host_memory.hpp"
#include "runtime/state.hpp"
#include "smalt/buffer.hpp"
#include "smalt/error.hpp"

namespace smalt::detail {
namespace {

// The cache holds at most this fraction of the device, since other libraries share it.
constexpr i64 kCacheShare = 8;

}  // namespace

// Eight classes to each power of two waste at most an eighth, and never more than 2 MiB.
i64 Allocator::block_size(i64 bytes) const {
  if (!device_.caches_memory()) return bytes;
  return round_up(bytes,
                  std::clamp<i64>(static_cast<i64>(std::bit_floor<u64>(bytes)) / 8, 512, 2 << 20));
}

void* Allocator::take_cached(Shelf shelf) {
  const std::scoped_lock lock(mutex_);
  const auto found = cached_.find(shelf);
  if (found == cached_.end() || found->second.empty()) return nullptr;
  void* block = found->second.back();
  found->second.pop_back();
  stats_.cached -= shelf.second;
  return block;
}

// Linux promises memory that it does not have, and kills the process that comes to use it.
void* Allocator::take_new(i64 size) {
  constexpr i64 kWorthChecking = 16 << 20;
  const DeviceInfo& info = device_.info();
  const MemoryStats held = stats();
  if (size > info.memory_bytes - held.in_use - held.cached) return nullptr;
  if (info.uses_host_memory && size >= kWorthChecking && size > available_host_memory())
    return nullptr;
  return device_.allocate(size);
}

void* Allocator::allocate(const QueueState* queue, i64 bytes) {
  const i64 size = block_size(bytes);
  void* block = take_cached({queue, size});
  if (block == nullptr) block = take_new(size);
  if (block == nullptr) {
    release();
    block = take_new(size);
  }
  const std::scoped_lock lock(mutex_);
  if (block == nullptr) {
    const DeviceInfo& info = device_.info();
    throw OutOfMemory(concat(info.name, " cannot allocate ", ceil_div(bytes, 1 << 20),
                             " MiB: it has ", info.memory_bytes >> 20, " MiB, of which Smalt uses ",
                             stats_.in_use >> 20,
                             ". Use a smaller batch or model, or free memory"));
  }
  stats_.in_use += size;
  stats_.peak_in_use = std::max(stats_.peak_in_use, stats_.in_use);
  return block;
}

void Allocator::free(const QueueState* queue, void* block, i64 bytes) noexcept {
  const i64 size = block_size(bytes);
  const i64 limit = device_.info().memory_bytes / kCacheShare;
  try {
    std::unique_lock lock(mutex_);
    stats_.in_use -= size;
    if (!unlimited_ && size <= limit && stats_.cached + size > limit) {
      // Otherwise the blocks of finished work would keep those of all later work out.
      lock.unlock();
      release();
      lock.lock();
    }
    if (device_.caches_memory() && (unlimited_ || stats_.cached + size <= limit)) {
      cached_[{queue, size}].push_back(block);
      stats_.cached += size;
      return;
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): free it below instead.
  }
  device_.free(block);
}

void Allocator::release(const QueueState* queue) noexcept {
  const std::scoped_lock lock(mutex_);
  std::erase_if(cached_, [&](const auto& entry) {
    const auto& [shelf, blocks] = entry;
    if (queue != nullptr && shelf.first != queue) return false;
    for (void* block : blocks) device_.free(block);
    stats_.cached -= shelf.second * std::ssize(blocks);
    return true;
  });
}

MemoryStats Allocator::stats() {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void Allocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_in_use = stats_.in_use;
}

void cache_without_limit(Device device) { device.state().allocator.lift_cache_limit(); }

Block allocate(const Queue& queue, i64 count, i64 element_bytes) {
  if (count < 0) throw std::invalid_argument(concat("a buffer cannot hold ", count, " values"));
  if (count > std::numeric_limits<i64>::max() / 2 / element_bytes) {
    throw OutOfMemory(concat("no device can hold ", count, " values of ", element_bytes, " bytes"));
  }
  if (count == 0) return {};
  QueueState& state = queue.state();
  const i64 bytes = count * element_bytes;
  return {state.device.allocator.allocate(&state, bytes), {state.shared_from_this(), bytes}};
}

void ReturnToCache::operator()(void* block) const noexcept {
  queue->device.allocator.free(queue.get(), block, bytes);
}

}  // namespace smalt::detail
