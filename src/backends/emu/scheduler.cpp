#include "backends/emu/scheduler.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace smalt::emu {

void Scheduler::prepare(int tiles, i64 seed, Tile tile) {
  while (std::ssize(fibers_) < tiles) fibers_.emplace_back(static_cast<int>(fibers_.size()));
  tile_ = std::move(tile);
  shuffling_ = seed != 0;
  if (shuffling_) random_.seed(seed);
  ready_.resize(tiles);
  fiber_of_.resize(tiles);
}

backend::Trap Scheduler::run_group(const std::function<void()>& meanwhile) {
  std::ranges::fill(fiber_of_, nullptr);
  fibers_used_ = 0;
  wake_all();
  for (Fiber* next = &fiber_for(take_ready());; next = paused_) {
    paused_ = nullptr;
    const backend::Trap trap =
        run_trapped(backend::Catching::everything, [&] { switch_to(*next); });
    running_ = &host_;
    if (paused_ == nullptr) return trap;
    meanwhile();
  }
}

void Scheduler::pause() {
  paused_ = running_;
  switch_to(host_);
}

// The rest of a stack can be reached, so a bad address in one is in its guard.
bool Scheduler::is_stack_guard(const void* address) const {
  return std::ranges::any_of(fibers_, [&](const Fiber& one) { return one.stack_holds(address); });
}

void Scheduler::serve(void* scheduler) {
  Scheduler& self = *static_cast<Scheduler*>(scheduler);
  for (;;) {
    self.tile_();
    if (self.others_ready() && self.fiber_of_[self.ready_[self.ready_first_]] == nullptr) {
      self.fiber_of_[self.take_ready()] = self.running_;
    } else {
      self.wait();  // For ever: the next group restarts this fiber.
    }
  }
}

void Scheduler::yield() {
  const int size = static_cast<int>(ready_.size());
  int& last = ready_[(ready_first_ + ready_count_++) % size];
  last = current_;
  if (shuffling_) std::swap(last, ready_[(ready_first_ + random_() % ready_count_) % size]);
  wait();
}

void Scheduler::wait() { switch_to(others_ready() ? fiber_for(take_ready()) : host_); }

void Scheduler::wake_all() {
  std::iota(ready_.begin(), ready_.end(), 0);
  shuffle(ready_);
  ready_first_ = 0;
  ready_count_ = static_cast<int>(ready_.size());
}

void Scheduler::abandon_group() {
  switch_to(host_);
  __builtin_unreachable();
}

int Scheduler::take_ready() {
  current_ = ready_[ready_first_];
  if (++ready_first_ == std::ssize(ready_)) ready_first_ = 0;
  --ready_count_;
  return current_;
}

Fiber& Scheduler::fiber_for(int tile) {
  if (fiber_of_[tile] == nullptr) {
    fiber_of_[tile] = &fibers_[fibers_used_++];
    fiber_of_[tile]->restart(serve, this);
  }
  return *fiber_of_[tile];
}

void Scheduler::switch_to(Fiber& next) {
  if (&next != running_) std::exchange(running_, &next)->switch_to(next);
}

}  // namespace smalt::emu
