// Remembering plans.
#pragma once

#include <map>
#include <mutex>

namespace smalt::cuda {

// Writing a kernel's source takes longer than launching it, so it is done once for each key.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    const std::scoped_lock lock(mutex_);
    auto found = values_.find(key);
    if (found == values_.end()) found = values_.emplace(key, make()).first;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> values_;
};

}  // namespace smalt::cuda
