// Offers the tensor cores to the networks in users' kernels.
#include "backends/cuda/in_kernel/pack.cuh"
#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_in_kernel.hpp"

namespace smalt::cuda {
namespace {

class CudaInKernel final : public nn::TunedInKernel {
 public:
  const nn::EvaluatorSource* evaluator(Device device) override {
    static constexpr nn::EvaluatorSource kWarps{"smalt::cuda::WarpEvaluator",
                                                "backends/cuda/in_kernel/evaluator.cuh"};
    return Gpu::of(device.info()).matrix_unit() == MatrixUnit::none ? nullptr : &kWarps;
  }

  View<const u8> pack(nn::Workspace& workspace, const nn::MlpShape& shape, float frequency,
                      View<const float> parameters) override {
    const View<u8> packed = workspace.take<u8>(PackedLayer::offset(shape, shape.layers()));
    int tiles = 0;  // A group packs one.
    for (int layer = 0; layer < shape.layers(); ++layer) {
      tiles = std::max(tiles, PackedLayer(shape, layer).tiles());
    }
    workspace.queue().launch(PackForWarps{shape, frequency, parameters, packed},
                             {i64{tiles} * shape.layers()});
    return packed;
  }
};

const backend::RegisterExtension<nn::TunedInKernel, CudaInKernel> kInKernel;

}  // namespace
}  // namespace smalt::cuda
