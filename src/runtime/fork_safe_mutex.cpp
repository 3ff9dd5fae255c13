#include "runtime/fork_safe_mutex.hpp"

#include <pthread.h>

#include <algorithm>
#include <vector>

namespace smalt::detail {
namespace {

class Mutexes {
 public:
  static Mutexes& instance() {
    static Mutexes* const all = [] {
      const auto unlock = [] { instance().unlock_all(); };
      pthread_atfork([] { instance().lock_all(); }, unlock, unlock);
      return new Mutexes;
    }();
    return *all;
  }

  void add(std::mutex& mutex) {
    const std::scoped_lock lock(guard_);
    mutexes_.push_back(&mutex);
  }

 private:
  // A holder may be making a new mutex, so guard_ is never held while waiting for another.
  void lock_all() {
    for (std::size_t locked = 0;; ++locked) {
      guard_.lock();
      if (locked == mutexes_.size()) return;
      std::mutex* next = mutexes_[locked];
      guard_.unlock();
      next->lock();
    }
  }

  void unlock_all() {
    std::ranges::for_each(mutexes_, &std::mutex::unlock);
    guard_.unlock();
  }

  std::mutex guard_;
  std::vector<std::mutex*> mutexes_;
};

}  // namespace

ForkSafeMutex::ForkSafeMutex() { Mutexes::instance().add(*this); }

}  // namespace smalt::detail
