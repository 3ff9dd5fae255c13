// How a framework's own CUDA libraries can be put to work on Smalt's queues.
#pragma once

#include <cstdint>

#include "smalt/queue.hpp"

namespace smalt::tensor {

// The extension of a device whose memory is CUDA's, in the primary context.
class CudaStreams {
 public:
  static constexpr const char* kName = "smalt::tensor::CudaStreams";

  virtual ~CudaStreams() = default;
  // The device's number, as the CUDA runtime counts.
  virtual int ordinal(Device device) const = 0;
  // The queue's CUstream.
  virtual std::uintptr_t handle(const Queue& queue) const = 0;
};

}  // namespace smalt::tensor
