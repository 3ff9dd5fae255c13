// What the Device and Queue handles point to.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "runtime/allocator.hpp"
#include "smalt/queue.hpp"

namespace smalt::detail {

struct DeviceState {
  DeviceState(std::unique_ptr<backend::Device> device, int number)
      : backend(std::move(device)), ordinal(number), allocator(*backend) {}

  std::unique_ptr<backend::Device> backend;
  int ordinal;  // Below Kernel::kMaxDevices.
  Allocator allocator;
  ForkSafeMutex mutex;  // Guards `adopted`, and the owners that each queue holds.
  std::map<std::uintptr_t, Queue> adopted;
};

struct QueueState : std::enable_shared_from_this<QueueState> {
  using Owners = std::vector<std::shared_ptr<void>>;
  struct Held {
    Event until;
    Owners owners;
  };

  QueueState(DeviceState& owner, std::unique_ptr<backend::Queue> queue)
      : device(owner), backend(std::move(queue)) {}
  QueueState(const QueueState&) = delete;
  QueueState& operator=(const QueueState&) = delete;
  ~QueueState();

  void release_finished();
  Owners take_unmarked();

  DeviceState& device;
  std::unique_ptr<backend::Queue> backend;
  std::deque<Held> held;
  Owners unmarked;  // They will share the next Held's event.
  std::chrono::steady_clock::time_point last_marked;
};

}  // namespace smalt::detail
