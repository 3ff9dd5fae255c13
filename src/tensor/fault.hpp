// Bad values that only a kernel can see, such as indices. Waiting for a GPU after each such kernel
// would leave it idle, so there the error is raised after the next wait. The kernel skips the
// value, and the device stays usable.
#pragma once

#include "kernels/tensor/alarm.hpp"
#include "tensor/tensor.hpp"

namespace smalt::tensor {

// Hands alarms to the launches that follow it.
class Watch {
 public:
  explicit Watch(const Queue& queue);

  // Without a text, the alarm is off.
  Alarm alarm(const Complaint& complaint) const;
  // Throws as raise_faults does, unless that is left to raise_faults.
  void finish() const;

 private:
  const Queue& queue_;
  View<i32> latch_;
  View<Fault> record_;
  std::shared_ptr<Buffer<u8>> own_;  // Both of them, if the error is raised at once.
};

// For after a wait. Throws the first fault since the last call, if there was one: as
// std::out_of_range if it is about an index, and otherwise as std::runtime_error.
SMALT_API void raise_faults(Device device);

// Makes a fault unless the one boolean in `condition` is true.
SMALT_API void require(const Queue& queue, const Tensor& condition, const Complaint& complaint);

}  // namespace smalt::tensor
