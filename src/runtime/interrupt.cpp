#include "smalt/interrupt.hpp"

#include <utility>

namespace smalt {
namespace {

// Python's poll can wait 5 ms for the GIL, so it must be rare.
constexpr std::chrono::milliseconds kBetweenPolls{100};

thread_local InterruptScope* newest = nullptr;

}  // namespace

InterruptScope::InterruptScope(Poll poll, void* context)
    : poll_(poll), context_(context), outer_(std::exchange(newest, this)) {}

InterruptScope::~InterruptScope() { newest = outer_; }

void check_interrupt() {
  InterruptScope* const scope = newest;
  if (scope == nullptr || scope->poll_ == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < scope->due_) return;
  // The first check only starts the clock, so a short call never polls.
  const bool started = scope->due_ != decltype(now){};
  scope->due_ = now + kBetweenPolls;
  if (!started) return;
  const InterruptScope not_within_a_poll;
  scope->poll_(scope->context_);
}

}  // namespace smalt
