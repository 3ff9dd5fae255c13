// Noticing that training has stalled, without making a step wait for the device.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "kernels/nn/loss.hpp"
#include "kernels/nn/step.hpp"
#include "smalt/buffer.hpp"

namespace smalt::nn {

// FinishStep keeps a record on the device, which also tells the earliest step that could complete a
// stall. The host looks again only when the device has passed that step, so once in kStallLength
// while all is well. It looks through a queue of its own, which has no work to wait for.
class StallWatch : public std::enable_shared_from_this<StallWatch> {
 public:
  StallWatch(Queue home, Loss loss);

  View<i64> record() const { return record_.view(); }

  // Follows each step's launch on `queue`, one thread at a time. Tells whether to call `report`.
  bool count_step(const Queue& queue);

  // Throws FloatingPointError, once, for stalls among the steps so far. If there can be any, it
  // waits for the home queue. Any thread may call it.
  void report();

 private:
  Queue home_;
  Loss loss_;
  Buffer<i64> record_;
  std::optional<Queue> side_;
  std::optional<Event> passed_;  // Done once the device is past next_look_.
  std::atomic<i64> launched_ = 0;
  std::atomic<i64> next_look_ = kStallLength;
  std::atomic<i64> reported_ = 0;
  std::atomic<bool> has_uncounted_steps_ = false;  // In a graph that its caller replays.
};

}  // namespace smalt::nn
