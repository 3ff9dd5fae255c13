// Stacks that take turns on one thread.
#pragma once

#include <cstddef>
#include <optional>

#include "backends/emu/pages.hpp"

// swapcontext makes a system call for each switch, so it serves only where we have nothing better.
#if !defined(__x86_64__) && !defined(SMALT_EMU_UCONTEXT)
#define SMALT_EMU_UCONTEXT
#endif
#ifdef SMALT_EMU_UCONTEXT
#include <ucontext.h>
#endif

namespace smalt::emu {

class Fiber {
 public:
  using Body = void (*)(void* argument);

  // Stands for whichever thread switches away from it.
  Fiber() = default;
  // Has a stack of its own, with a guard below. `number` staggers stacks across the cache's sets.
  explicit Fiber(int number);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Forgets what the fiber was doing, without unwinding. `body` must never return.
  void restart(Body body, void* argument);
  // Suspends this fiber, which must be the running one.
  void switch_to(Fiber& next);

  bool stack_holds(const void* address) const { return stack_ && stack_->holds(address); }

 private:
  [[noreturn]] static void enter();
  void announce_arrival();

  std::optional<Pages> stack_;
  const void* bottom_ = nullptr;
  std::size_t bytes_ = 0;
  Body body_ = nullptr;
  void* argument_ = nullptr;
  [[maybe_unused]] void* sanitizer_state_ = nullptr;
#ifdef SMALT_EMU_UCONTEXT
  ucontext_t context_{};
#else
  void* stack_pointer_ = nullptr;
#endif
};

}  // namespace smalt::emu
