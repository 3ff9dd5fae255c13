// What the Device and Queue handles point to.
#pragma once

#include <map>
#include <memory>
#include <utility>

#include "runtime/allocator.hpp"
#include "runtime/keep_alive.hpp"
#include "smalt/queue.hpp"

namespace smalt::detail {

struct DeviceState {
  // A native stream, and for a handle that means another stream on each thread, which thread.
  using StreamKey = std::pair<std::uintptr_t, u64>;

  DeviceState(std::unique_ptr<backend::Device> device, int number)
      : backend(std::move(device)), ordinal(number), allocator(*backend) {}

  std::unique_ptr<backend::Device> backend;
  int ordinal;  // Below Kernel::kMaxDevices.
  Allocator allocator;
  ForkSafeMutex mutex;  // Guards `adopted`, and the owners that each queue holds.
  std::map<StreamKey, std::shared_ptr<QueueState>> adopted;
  u64 adoptions = 0;
};

struct QueueState : std::enable_shared_from_this<QueueState> {
  QueueState(DeviceState& owner, std::unique_ptr<backend::Queue> queue, bool lasting)
      : device(owner), backend(std::move(queue)), is_lasting(lasting) {}
  QueueState(const QueueState&) = delete;
  QueueState& operator=(const QueueState&) = delete;
  ~QueueState();

  DeviceState& device;
  std::unique_ptr<backend::Queue> backend;
  // Whether the stream is the default one or ours. A caller's may be destroyed between two calls.
  bool is_lasting;
  u64 last_adoption = 0;
  KeptAlive kept{*this};
};

}  // namespace smalt::detail
