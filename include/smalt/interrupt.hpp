// Ending a long call early, as Ctrl-C does.
#pragma once

#include <chrono>

#include "smalt/export.hpp"

namespace smalt {

// While one of these is the thread's newest, Smalt calls its `poll` about ten times a second during
// long work, and `poll` may throw to end the call. Without a `poll`, the work runs to its end.
class SMALT_API InterruptScope {
 public:
  using Poll = void (*)(void* context);

  explicit InterruptScope(Poll poll = nullptr, void* context = nullptr);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void check_interrupt();

  Poll poll_;
  void* context_;
  InterruptScope* outer_;
  std::chrono::steady_clock::time_point due_;
};

// Polls if that is due, which takes a few nanoseconds if it is not. Call it only where an exception
// leaves everything whole, and with no lock held that the poll might need: it runs user code.
SMALT_API void check_interrupt();

}  // namespace smalt
