// Holds the owners of callers' arrays until a queue's work on them is done.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <vector>

#include "smalt/backend/backend.hpp"

namespace smalt::detail {

struct QueueState;

// A busy queue's owners are released by its next calls. Once it falls quiet, a background thread
// releases the rest. The device's mutex guards the members.
class KeptAlive {
 public:
  using Clock = std::chrono::steady_clock;
  using Owners = std::vector<std::shared_ptr<void>>;

  explicit KeptAlive(QueueState& queue) : queue_(queue) {}

  void add(std::shared_ptr<void> owner);
  void release_finished();
  // For a caller that is about to wait for the queue.
  Owners take_unmarked();
  // The background thread's turn. False when nothing is left, and it need not come again.
  bool sweep();

 private:
  struct Held {
    std::shared_ptr<backend::Event> until;
    Owners owners;
  };

  void mark(Owners owners);

  QueueState& queue_;
  std::deque<Held> held_;
  Owners unmarked_;  // They will share the next Held's event.
  Clock::time_point last_marked_;
  bool is_watched_ = false;
};

}  // namespace smalt::detail
