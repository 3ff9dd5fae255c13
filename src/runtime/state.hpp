// What the Device and Queue handles point to.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "runtime/allocator.hpp"
#include "smalt/queue.hpp"

namespace smalt::detail {

struct DeviceState {
  DeviceState(std::unique_ptr<backend::Device> device, int number)
      : backend(std::move(device)), ordinal(number), allocator(*backend) {}

  std::unique_ptr<backend::Device> backend;
  int ordinal;  // Below Kernel::kMaxDevices.
  Allocator allocator;
  ForkSafeMutex mutex;  // Guards `adopted`, and each queue's `held`.
  std::map<std::uintptr_t, Queue> adopted;
};

struct QueueState : std::enable_shared_from_this<QueueState> {
  struct Held {
    Event until;
    std::shared_ptr<void> owner;
  };

  QueueState(DeviceState& owner, std::unique_ptr<backend::Queue> queue)
      : device(owner), backend(std::move(queue)) {}
  QueueState(const QueueState&) = delete;
  QueueState& operator=(const QueueState&) = delete;
  ~QueueState();

  void release_finished();

  DeviceState& device;
  std::unique_ptr<backend::Queue> backend;
  std::deque<Held> held;
};

}  // namespace smalt::detail
