// How often the host looks at a device's progress.
#pragma once

#include <chrono>

#include "smalt/device.hpp"

namespace smalt::kmeans {

// Batches of steps grow while they are quick: a GPU is then never idle for long, and an interrupt
// never waits behind a long queue.
class Pacer {
 public:
  Pacer(const DeviceInfo& device, i64 longest)
      : longest_(device.kind == DeviceKind::gpu ? longest : 1) {}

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

}  // namespace smalt::kmeans
