// Remembering plans that any thread may ask for.
#pragma once

#include <mutex>

#include "backends/cuda/plan_cache.hpp"

namespace smalt::cuda {

// Writing a kernel's source takes longer than launching it, so it is done once for each key. Values
// are returned as copies, so they should be pointers.
template <class Key, class Value>
class Memo {
 public:
  explicit Memo(std::size_t capacity) : values_(capacity) {}
  Memo() = default;

  template <class Make>
  Value get(const Key& key, const Make& make) {
    const std::scoped_lock lock(mutex_);
    return values_.get(key, make);
  }

 private:
  std::mutex mutex_;
  PlanCache<Key, Value> values_{1 << 14};
};

}  // namespace smalt::cuda
