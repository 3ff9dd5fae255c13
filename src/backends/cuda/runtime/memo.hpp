// Remembering plans.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <type_traits>

namespace smalt::cuda {

// Writing a kernel's source takes longer than launching it, so it is done once for each key. Keys
// may hold sizes, so the value that was used longest ago makes room.
template <class Key, class Value, std::size_t Capacity = 1024>
class Memo {
 public:
  // Pointers are copied. Any other value lasts until the next call, so its users need their own
  // lock.
  using Result =
      std::conditional_t<std::is_nothrow_copy_constructible_v<Value>, Value, const Value&>;

  template <class Make>
  Result get(const Key& key, const Make& make) {
    const std::scoped_lock lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      if (entries_.size() >= Capacity) {
        entries_.erase(std::ranges::min_element(
            entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
      }
      found = entries_.emplace(key, Entry{make()}).first;
    }
    found->second.last_use = ++uses_;
    return found->second.value;
  }

 private:
  struct Entry {
    Value value;
    std::uint64_t last_use = 0;
  };

  std::recursive_mutex mutex_;  // Compiling runs signals' handlers, which may launch too.
  std::map<Key, Entry> entries_;
  std::uint64_t uses_ = 0;
};

}  // namespace smalt::cuda
