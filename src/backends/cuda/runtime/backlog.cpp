#include "backends/cuda/runtime/backlog.hpp"

#include "smalt/backend/background.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::cuda {

void Backlog::add(std::shared_future<void> needed, std::function<void()> work) {
  constexpr std::size_t kMostEntries = 1 << 14;  // Each holds a kernel's arguments.
  {
    const std::scoped_lock lock(mutex_);
    entries_.push_back({std::move(needed), std::move(work)});
    ++size_;
  }
  size_ < kMostEntries ? static_cast<void>(do_what_is_ready()) : wait_for_all();
}

std::shared_future<void> Backlog::do_what_is_ready() {
  const std::scoped_lock lock(mutex_);
  while (!entries_.empty()) {
    const std::shared_future<void>& needed = entries_.front().needed;
    if (needed.valid() && !backend::has_ended(needed)) return needed;
    const Entry entry = std::move(entries_.front());
    entries_.pop_front();
    try {
      entry.work();
    } catch (...) {
      --size_;
      throw;
    }
    --size_;
  }
  return {};
}

void Backlog::finish_uninterrupted() {
  const InterruptScope uninterrupted;
  finish();
}

// No lock is held while waiting, since a signal's handler may launch too.
void Backlog::wait_for_all() {
  for (auto needed = do_what_is_ready(); needed.valid(); needed = do_what_is_ready()) {
    backend::wait_for_end(needed);
  }
}

}  // namespace smalt::cuda
