// How often the host looks at a device's progress.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>

#include "smalt/backend/backend.hpp"
#include "smalt/queue.hpp"

namespace smalt::kmeans {

// Batches of steps grow while they are quick: a GPU is then never idle for long, and an interrupt
// never waits behind a long queue.
class Pacer {
 public:
  Pacer(const DeviceInfo& device, i64 longest)
      : longest_(device.throughput.runs_behind_host ? longest : 1) {}

  // Call when the last batch is done.
  i64 next_batch() {
    constexpr std::chrono::milliseconds kQuick{20};
    const auto now = std::chrono::steady_clock::now();
    if (batch_ < longest_ && now - started_ < kQuick) batch_ *= 2;
    started_ = now;
    return batch_;
  }

 private:
  i64 longest_;
  i64 batch_ = 1;
  std::chrono::steady_clock::time_point started_;
};

// Cuts a long pass into slices of a fraction of a second, and polls between them. It learns their
// length, since values that defeat a filter make the same shape a hundred times slower.
class Slicer {
 public:
  static constexpr i64 kUsualCaution = 16;

  // Lengths are multiples of `unit`. One of `longest` is quick on ordinary values, and the first
  // is `caution` times shorter.
  Slicer(i64 unit, i64 longest, i64 caution = kUsualCaution)
      : unit_(unit), most_units_(ceil_div(longest, unit)), units_(ceil_div(most_units_, caution)) {}

  // Calls launch(first, count) for slices of `total` items.
  template <class Launch>
  void run(const Queue& queue, const std::function<void()>& poll, i64 total, const Launch& launch) {
    constexpr std::chrono::milliseconds kQuick{100};
    constexpr i64 kStep = 4;
    for (i64 first = 0; first < total;) {
      const auto started = std::chrono::steady_clock::now();
      const i64 count = std::min(units_ * unit_, total - first);
      launch(first, count);
      first += count;
      // Work that is being captured in a graph has not started, and cannot be waited for.
      if (first < total && !queue.backend().is_capturing()) {
        queue.synchronize();
        const auto taken = std::chrono::steady_clock::now() - started;
        if (taken < kQuick) units_ = std::min(units_ * kStep, most_units_);
        if (taken > 2 * kStep * kQuick) units_ = ceil_div(units_, kStep);
      }
      poll();
    }
  }

 private:
  i64 unit_;
  i64 most_units_;
  i64 units_;
};

}  // namespace smalt::kmeans
