// A device's cache of freed blocks, and the one policy that bounds it.
#pragma once

#include <list>
#include <map>
#include <tuple>
#include <unordered_map>

#include "runtime/fork_safety.hpp"
#include "smalt/backend/backend.hpp"

namespace smalt::detail {

struct QueueState;

// A freed block is kept for its queue. A queue runs in order, so its next user of the block cannot
// overtake the last one, and reuse needs no event.
//
// What is reserved, in use or not, stays within twice the peak in use (or a small allowance above
// it). At that limit a request takes any larger idle block, and failing that the blocks that have
// been idle longest go back to the device. So work whose sizes vary settles on the blocks of its
// largest case. Blocks are never split, since one small survivor would pin a large block.
class Allocator {
 public:
  explicit Allocator(backend::Device& device) : device_(device) {}

  // Throws OutOfMemory if the device is still full after the cache has been emptied.
  void* allocate(const QueueState* queue, i64 bytes);
  void free(const QueueState* queue, void* block, i64 bytes) noexcept;

  // Gives back one queue's idle blocks, or all of them.
  void release(const QueueState* queue = nullptr) noexcept;
  // Gives back all but an allowance, when a job ends.
  void trim() noexcept;

  MemoryStats stats();
  i64 available();
  void reset_peak();
  void serve_a_framework();

 private:
  struct Idle {
    const QueueState* queue;
    i64 size;
    void* block;
  };
  using IdleList = std::list<Idle>;
  using Key = std::tuple<const QueueState*, i64, void*>;

  i64 size_class(i64 bytes) const;
  void* take_new(i64 size);

  // These need the lock.
  i64 reserve_limit(i64 in_use) const;
  void* take_idle(const QueueState* queue, i64 size);
  void evict(IdleList::iterator idle, IdleList& evicted);
  void count_in_use(i64 size);

  template <class Choose>
  void give_back(const Choose& choose) noexcept;

  backend::Device& device_;
  ForkSafeMutex mutex_;
  IdleList idle_;  // The oldest first.
  std::map<Key, IdleList::iterator> by_size_;
  std::unordered_map<void*, i64> surplus_of_;  // Blocks in use that are larger than was asked.
  i64 idle_bytes_ = 0;
  i64 surplus_ = 0;
  i64 in_use_ = 0;
  i64 peak_ = 0;           // Since the cache was last cut back.
  i64 reported_peak_ = 0;  // Since reset_peak().
  bool framework_ = false;
};

}  // namespace smalt::detail
