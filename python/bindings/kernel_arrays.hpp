// A custom kernel's arrays, as the device that runs it can reach them.
#pragma once

#include "array.hpp"

namespace smalt::python {

// Those that it cannot reach are copied. Those that overlap share one copy, so that a kernel sees
// the same aliasing on every device.
class KernelArrays {
 public:
  KernelArrays(Queue queue, const std::vector<Array>& arrays);

  u8* address(std::size_t index) const { return addresses_[index]; }
  // Brings back what the kernel wrote to an array's copy, if it has one.
  void finish(std::size_t index) const;

 private:
  Queue queue_;
  const std::vector<Array>& arrays_;
  std::vector<u8*> addresses_;
  std::vector<Buffer<u8>> copies_;
};

}  // namespace smalt::python
