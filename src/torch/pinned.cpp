// Pinned host memory. It is page-locked if the current device has a use for that.
#include <c10/core/impl/alloc_cpu.h>

#include <bit>

#include "call.hpp"

namespace smalt::shim {
namespace {

// Locking pages takes milliseconds, so freed blocks are kept, in sizes that are powers of two.
// All the blocks together stay within twice the most that was in use at once.
class PinnedAllocator final : public c10::Allocator {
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

  void empty_cache() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [bytes, idle] : idle_) idle.second->unlock(idle.first);
    idle_.clear();
  }

 private:
  void* take_locked(const Block& block) {
    std::unique_lock lock(mutex_);
    if (const auto kept = idle_.extract(block.bytes)) return kept.mapped().first;
    std::size_t idle_bytes = 0;
    for (const auto& idle : idle_) idle_bytes += idle.first;
    const bool too_many = bytes_in_use_ + idle_bytes + block.bytes > 2 * peak_bytes_;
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
