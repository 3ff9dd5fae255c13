// Pinned host memory. It is page-locked if the current device has a use for that.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>

#include "device.hpp"

namespace smalt::shim {
namespace {

// Locking pages takes milliseconds, so freed blocks are kept, in sizes that are powers of two.
// All the blocks together stay within twice the most that was in use at once.
class PinnedAllocator final : public at::HostAllocator {
 public:
  struct Block {
    std::size_t bytes;
    PageLocking* locking;  // Null for ordinary memory.
  };

  static PinnedAllocator& instance() {
    static auto& allocator = *new PinnedAllocator;  // Tensors may outlive every static object.
    return allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    auto* locking = device_at(-1).extension<PageLocking>();
    const Block block{locking != nullptr ? std::bit_ceil(bytes) : std::max<std::size_t>(bytes, 1),
                      locking};
    void* memory = locking != nullptr ? take_locked(block) : c10::alloc_cpu(block.bytes);
    const std::scoped_lock lock(mutex_);
    peak_bytes_ = std::max(peak_bytes_, bytes_in_use_ += block.bytes);
    in_use_.emplace(static_cast<const u8*>(memory), block);
    return {memory, memory, [](void* freed) { instance().release(freed); }, at::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool holds(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto found = in_use_.lower_bound(static_cast<const u8*>(address));
    return found != in_use_.end() && address < found->first + found->second.bytes;
  }

  // A copy that does not block keeps its storage alive, so there is nothing to note.
  bool record_event(void* address, void* /*context*/, c10::Stream /*stream*/) override {
    return holds(address);
  }

  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex_);
    at::HostStats stats;
    stats.active_requests.current = std::ssize(in_use_);
    stats.allocations.current = std::ssize(in_use_) + std::ssize(idle_);
    stats.active_bytes.current = static_cast<i64>(bytes_in_use_);
    stats.allocated_bytes.current = static_cast<i64>(bytes_in_use_ + idle_bytes());
    return stats;
  }
  // It reports only present values.
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  void empty_cache() override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [bytes, idle] : idle_) idle.second->unlock(idle.first);
    idle_.clear();
  }

 private:
  std::size_t idle_bytes() const {
    std::size_t bytes = 0;
    for (const auto& idle : idle_) bytes += idle.first;
    return bytes;
  }

  void* take_locked(const Block& block) {
    std::unique_lock lock(mutex_);
    if (const auto kept = idle_.extract(block.bytes)) return kept.mapped().first;
    const bool too_many = bytes_in_use_ + idle_bytes() + block.bytes > 2 * peak_bytes_;
    lock.unlock();
    if (too_many) empty_cache();
    void* memory = block.locking->allocate_locked(static_cast<i64>(block.bytes));
    if (memory == nullptr) {
      empty_cache();
      memory = block.locking->allocate_locked(static_cast<i64>(block.bytes));
    }
    TORCH_CHECK_WITH(OutOfMemoryError, memory != nullptr, "cannot pin ", block.bytes >> 20,
                     " MiB of host memory; pin fewer or smaller tensors");
    return memory;
  }

  void release(void* memory) {
    const std::scoped_lock lock(mutex_);
    const Block block = in_use_.extract(static_cast<const u8*>(memory)).mapped();
    bytes_in_use_ -= block.bytes;
    if (block.locking == nullptr) return c10::free_cpu(memory);
    idle_.emplace(block.bytes, std::pair(memory, block.locking));
  }

  std::mutex mutex_;
  std::map<const u8*, Block, std::greater<>> in_use_;
  std::multimap<std::size_t, std::pair<void*, PageLocking*>> idle_;
  std::size_t bytes_in_use_ = 0;
  std::size_t peak_bytes_ = 0;
};

}  // namespace

void install_pinned_memory() { at::setHostAllocator(kDeviceType, &PinnedAllocator::instance()); }

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

void empty_pinned_cache() { PinnedAllocator::instance().empty_cache(); }

// Where PyTorch has CUDA, it takes some pinned tensors from CUDA's allocator instead of this one.
bool is_pinned(const void* address) {
  return PinnedAllocator::instance().holds(address) || is_locked_for(device_at(-1), address);
}

bool is_locked_for(Device device, const void* address) {
  const auto* locking = device.extension<PageLocking>();
  return locking != nullptr && locking->is_locked(address);
}

}  // namespace smalt::shim
