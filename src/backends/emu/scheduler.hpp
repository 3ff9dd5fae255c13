// Runs one group's tiles on one thread, in an order that depends on the seed alone.
#pragma once

#include <deque>
#include <functional>
#include <random>
#include <vector>

#include "backends/emu/fiber.hpp"
#include "smalt/backend/traps.hpp"

namespace smalt::emu {

// A tile takes a fiber when it starts and hands it on when it ends, so tiles that never wait all
// run on one stack, with no switch between them.
class Scheduler {
 public:
  using Tile = std::function<void()>;

  // `tile` runs the tile that current() names, and must not throw.
  void prepare(int tiles, i64 seed, Tile tile);
  // Returns when no tile can go on, or one has trapped. Those that are still waiting are dropped.
  // When a tile pauses, `meanwhile` runs on the thread's own stack, and may throw.
  backend::Trap run_group(const std::function<void()>& meanwhile);

  // Without a seed, leaves the order as it is.
  template <class T>
  void shuffle(std::vector<T>& order) {
    if (!shuffling_) return;
    for (std::size_t size = order.size(); size > 1; --size) {
      std::swap(order[size - 1], order[random_() % size]);
    }
  }

  // The rest are for the running tile to call.
  int current() const { return current_; }
  bool on_own_stack(const void* address) const { return running_->stack_holds(address); }
  bool others_ready() const { return ready_count_ > 0; }

  // Lets the other ready tiles run first.
  void yield();
  // Waits until some tile calls wake_all(), which it must follow with wait() itself.
  void wait();
  void wake_all();
  void pause();
  [[noreturn]] void abandon_group();
  bool is_stack_guard(const void* address) const;

 private:
  static void serve(void* scheduler);
  int take_ready();
  Fiber& fiber_for(int tile);
  void switch_to(Fiber& next);

  Tile tile_;
  bool shuffling_ = false;
  std::mt19937_64 random_;

  std::vector<int> ready_;  // A ring.
  int ready_first_ = 0;
  int ready_count_ = 0;
  int current_ = 0;

  Fiber host_;
  Fiber* running_ = &host_;
  Fiber* paused_ = nullptr;
  std::deque<Fiber> fibers_;
  std::size_t fibers_used_ = 0;
  std::vector<Fiber*> fiber_of_;  // Null until the tile starts.
};

}  // namespace smalt::emu
