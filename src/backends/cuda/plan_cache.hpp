// Remembering plans that depend on a shape, of which a program may have any number.
#pragma once

#include <list>
#include <map>

namespace smalt::cuda {

// Keeps the plans that were used last. Its caller locks it.
template <class Key, class Plan>
class PlanCache {
 public:
  explicit PlanCache(std::size_t capacity) : capacity_(capacity) {}

  // The result is valid until the next call.
  template <class Make>
  const Plan& get(const Key& key, const Make& make) {
    if (const auto found = places_.find(key); found != places_.end()) {
      by_last_use_.splice(by_last_use_.end(), by_last_use_, found->second);
    } else {
      places_.emplace(key, by_last_use_.insert(by_last_use_.end(), {key, make()}));
      if (places_.size() > capacity_) {
        places_.erase(by_last_use_.front().first);
        by_last_use_.pop_front();
      }
    }
    return by_last_use_.back().second;
  }

 private:
  using Entries = std::list<std::pair<Key, Plan>>;

  std::size_t capacity_;
  Entries by_last_use_;
  std::map<Key, typename Entries::iterator> places_;
};

}  // namespace smalt::cuda
