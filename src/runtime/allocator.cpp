#include "runtime/allocator.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "runtime/recording/graph_state.hpp"
#include "runtime/recording/pins.hpp"
#include "runtime/state.hpp"
#include "smalt/buffer.hpp"
#include "smalt/error.hpp"

namespace smalt::detail {
namespace {

// Idle memory that is not worth returning, since that waits for the whole device.
constexpr i64 kAllowance = i64{256} << 20;
// Other libraries share the device, so at most this fraction of it lies idle. A framework's device
// has it to itself, frees nearly all that it uses at each step, and is held to its peak instead.
constexpr i64 kIdleShare = 8;
constexpr i64 kFrameworkAllowance = i64{4} << 20;

}  // namespace

// Eight classes to each power of two waste at most an eighth, and never more than 2 MiB.
i64 Allocator::size_class(i64 bytes) const {
  if (!device_.caches_memory()) return bytes;
  return round_up(bytes,
                  std::clamp<i64>(static_cast<i64>(std::bit_floor<u64>(bytes)) / 8, 512, 2 << 20));
}

i64 Allocator::reserve_limit(i64 in_use) const {
  const i64 peak = std::max(peak_, in_use);
  return std::max(2 * peak, framework_ ? peak + kFrameworkAllowance : in_use + kAllowance);
}

void Allocator::count_in_use(i64 size) {
  in_use_ += size;
  peak_ = std::max(peak_, in_use_);
  reported_peak_ = std::max(reported_peak_, in_use_);
}

void* Allocator::take_idle(const QueueState* queue, i64 size) {
  const auto found = by_size_.lower_bound({queue, size, nullptr});
  if (found == by_size_.end() || found->second->queue != queue) return nullptr;
  const Idle idle = *found->second;
  if (const i64 surplus = idle.size - size; surplus > 0) {
    // With the surplus within the peak, evicting idle blocks can always meet the limit.
    const bool at_limit = in_use_ + surplus_ + idle_bytes_ + size > reserve_limit(in_use_ + size);
    if ((surplus > size / 4 && !at_limit) || surplus_ + surplus > peak_) return nullptr;
    surplus_of_.emplace(idle.block, surplus);
    surplus_ += surplus;
  }
  idle_.erase(found->second);
  by_size_.erase(found);
  idle_bytes_ -= idle.size;
  count_in_use(size);
  return idle.block;
}

void Allocator::evict(IdleList::iterator idle, IdleList& evicted) {
  by_size_.erase({idle->queue, idle->size, idle->block});
  idle_bytes_ -= idle->size;
  evicted.splice(evicted.end(), idle_, idle);
}

// Freeing waits for the device, so it happens after the lock is gone.
template <class Choose>
void Allocator::give_back(const Choose& choose) noexcept {
  IdleList evicted;
  {
    const std::scoped_lock lock(mutex_);
    choose(evicted);
  }
  for (const Idle& idle : evicted) device_.free(idle.block);
}

// Linux promises memory that it does not have, and kills the process that comes to use it.
void* Allocator::take_new(i64 size) {
  constexpr i64 kWorthChecking = 16 << 20;
  const DeviceInfo& info = device_.info();
  const MemoryStats held = stats();
  if (size > info.memory_bytes - held.in_use - held.cached) return nullptr;
  if (info.uses_host_memory && size >= kWorthChecking && size > device_.free_memory()) {
    return nullptr;
  }
  return device_.allocate(size);
}

void* Allocator::allocate(const QueueState* queue, i64 bytes) {
  const i64 size = size_class(bytes);
  {
    const std::scoped_lock lock(mutex_);
    if (void* block = take_idle(queue, size)) return block;
  }
  // Freeing waits for the device, which would end a caller's capture.
  const bool may_free = queue->is_lasting || queue->backend->capture_id() == 0;
  give_back([&](IdleList& evicted) {
    const i64 room = reserve_limit(in_use_ + size) - in_use_ - size - surplus_;
    while (may_free && !idle_.empty() && idle_bytes_ > room) evict(idle_.begin(), evicted);
  });
  void* block = take_new(size);
  if (block == nullptr) {
    release();
    block = take_new(size);
  }
  const std::scoped_lock lock(mutex_);
  if (block == nullptr) {
    const DeviceInfo& info = device_.info();
    throw OutOfMemory(concat(info.name, " cannot allocate ", ceil_div(bytes, 1 << 20),
                             " MiB: it has ", info.memory_bytes >> 20, " MiB, of which Smalt uses ",
                             in_use_ >> 20, ". Use a smaller batch or model, or free memory"));
  }
  count_in_use(size);
  return block;
}

void Allocator::free(const QueueState* queue, void* block, i64 bytes) noexcept {
  bool kept = false;
  give_back([&](IdleList& evicted) {
    i64 size = size_class(bytes);
    in_use_ -= size;
    if (const auto larger = surplus_of_.extract(block)) {
      size += larger.mapped();
      surplus_ -= larger.mapped();
    }
    const i64 most_idle = device_.info().memory_bytes / (framework_ ? 1 : kIdleShare);
    if (!device_.caches_memory() || size > most_idle) return;
    try {
      IdleList entry{{queue, size, block}};
      by_size_.emplace(Key{queue, size, block}, entry.begin());
      idle_.splice(idle_.end(), entry);
    } catch (const std::bad_alloc&) {
      return;
    }
    kept = true;
    idle_bytes_ += size;
    const i64 room = std::min(most_idle, reserve_limit(in_use_) - in_use_ - surplus_);
    while (!idle_.empty() && idle_bytes_ > room) evict(idle_.begin(), evicted);
  });
  if (!kept) device_.free(block);
}

void Allocator::release(const QueueState* queue) noexcept {
  give_back([&](IdleList& evicted) {
    for (auto next = idle_.begin(); next != idle_.end();) {
      const auto idle = next++;
      if (queue == nullptr || idle->queue == queue) evict(idle, evicted);
    }
    if (queue == nullptr) peak_ = in_use_;
  });
}

void Allocator::trim() noexcept {
  give_back([&](IdleList& evicted) {
    while (idle_bytes_ > kAllowance) evict(idle_.begin(), evicted);
    if (!evicted.empty()) peak_ = in_use_;
  });
}

MemoryStats Allocator::stats() {
  const std::scoped_lock lock(mutex_);
  return {.in_use = in_use_, .peak_in_use = reported_peak_, .cached = idle_bytes_ + surplus_};
}

i64 Allocator::available() {
  const i64 free = device_.free_memory();
  const std::scoped_lock lock(mutex_);
  return std::min(free + idle_bytes_, device_.info().memory_bytes - in_use_ - surplus_);
}

void Allocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  reported_peak_ = in_use_;
}

void Allocator::serve_a_framework() {
  const std::scoped_lock lock(mutex_);
  framework_ = true;
}

Block allocate(const Queue& queue, i64 count, i64 element_bytes) {
  if (count < 0) throw std::invalid_argument(concat("a buffer cannot hold ", count, " values"));
  if (count > std::numeric_limits<i64>::max() / 4 / element_bytes) {
    throw OutOfMemory(concat("no device can hold ", count, " values of ", element_bytes, " bytes"));
  }
  if (count == 0) return {};
  QueueState& state = queue.state();
  const i64 bytes = count * element_bytes;
  GraphState* const recording = recording_on(queue);
  void* const spare = recording != nullptr ? recording->reuse_scratch(&state, bytes) : nullptr;
  Block block(spare != nullptr ? spare : state.device.allocator.allocate(&state, bytes),
              {state.shared_from_this(), bytes});
  if (recording != nullptr) recording->note_scratch(block.get());
  return block;
}

void ReturnToCache::operator()(void* block) const noexcept {
  Recorder* const recorder = Recorder::current();
  if (recorder != nullptr && recorder->state().keep_scratch(block, *this)) return;
  if (!keep_if_pinned(block, *this)) queue->device.allocator.free(queue.get(), block, bytes);
}

}  // namespace smalt::detail
