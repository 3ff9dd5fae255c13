#include "runtime/fork_safety.hpp"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

namespace smalt::detail {
namespace {

std::atomic<int> forks = 0;  // Between this process and the one that loaded Smalt.
std::atomic<int> indivisibles = 0;

class Mutexes {
 public:
  static Mutexes& instance() {
    static Mutexes* const all = [] {
      pthread_atfork([] { instance().lock_all(); }, [] { instance().unlock_all(); },
                     [] {
                       ++forks;
                       instance().unlock_all();
                     });
      return new Mutexes;
    }();
    return *all;
  }

  void add(std::mutex& mutex) {
    const std::scoped_lock lock(guard_);
    mutexes_.push_back(&mutex);
  }

  std::mutex gate;  // No Indivisible starts while a fork holds it.

 private:
  // A holder may be making a new mutex, so guard_ is never held while waiting for another.
  void lock_all() {
    gate.lock();
    while (indivisibles > 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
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
    gate.unlock();
  }

  std::mutex guard_;
  std::vector<std::mutex*> mutexes_;
};

}  // namespace

ForkSafeMutex::ForkSafeMutex() { Mutexes::instance().add(*this); }

void CallMutex::lock() {
  if (forks_ != forks) {
    const std::scoped_lock one_at_a_time(Mutexes::instance().gate);
    if (forks_ != forks) {
      new (&mutex_) std::recursive_timed_mutex;
      depth_ = 0;
    }
    forks_ = forks.load();
  }
  // By the system's clock, since ThreadSanitizer does not see a lock that is taken by any other.
  for (bool locked = mutex_.try_lock(); !locked;) {
    check_interrupt();
    locked =
        mutex_.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(50));
  }
  ++depth_;
}

void CallMutex::unlock() {
  // In a child of a signal's handler, the mutex has been made anew under its holder.
  if (depth_ == 0) return;
  --depth_;
  mutex_.unlock();
}

Indivisible::Indivisible() {
  const std::scoped_lock lock(Mutexes::instance().gate);
  ++indivisibles;
}

Indivisible::~Indivisible() { --indivisibles; }

}  // namespace smalt::detail
