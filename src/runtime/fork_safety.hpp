// A forked child has only the thread that forked, and finds memory as the others left it.
#pragma once

#include <atomic>
#include <mutex>

#include "smalt/export.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::detail {

// For the runtime's own tables. fork() waits until no other thread holds one, so the child finds
// every table whole and unlocked. They nest only from an earlier-made one to a later-made one, and
// live as long as the process.
class SMALT_API ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
};

// Lets calls on one object take turns, for as long as they like. A child finds it unlocked, so
// whoever holds it changes the object only within an Indivisible. It is recursive, since a signal's
// handler may use the object that it interrupted.
class SMALT_API CallMutex {
 public:
  void lock();  // An interrupt can end the wait.
  void unlock();
  // For the holder: whether it was already holding it.
  bool is_reentered() const { return depth_ > 1; }

 private:
  std::recursive_timed_mutex mutex_;
  int depth_ = 0;
  std::atomic<int> forks_ = 0;  // As of the last use.
};

// A change that neither an interrupt nor a fork may see half done. They do not nest.
class SMALT_API Indivisible {
 public:
  Indivisible();
  Indivisible(const Indivisible&) = delete;
  Indivisible& operator=(const Indivisible&) = delete;
  ~Indivisible();

 private:
  InterruptScope uninterrupted_;
};

}  // namespace smalt::detail
