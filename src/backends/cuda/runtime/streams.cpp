// Shows frameworks the CUDA streams behind queues.
#include "backends/cuda/runtime/queue.hpp"
#include "smalt/backend/registry.hpp"
#include "tensor/cuda_streams.hpp"

namespace smalt::cuda {
namespace {

class NativeStreams final : public tensor::CudaStreams {
 public:
  int ordinal(Device device) const override {
    return std::stoi(device.name().substr(device.name().find(':') + 1));
  }

  std::uintptr_t handle(const Queue& queue) const override {
    return reinterpret_cast<std::uintptr_t>(dynamic_cast<CudaQueue&>(queue.backend()).stream());
  }
};

const backend::RegisterExtension<tensor::CudaStreams, NativeStreams> kNativeStreams;

}  // namespace
}  // namespace smalt::cuda
