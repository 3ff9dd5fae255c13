// Offers the tensor cores to the networks in users' kernels.
#include "backends/cuda/in_kernel/evaluators.hpp"

#include "backends/cuda/in_kernel/pack.cuh"
#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::cuda {
namespace {

class CudaInKernel final : public nn::TunedInKernel {
 public:
  const nn::EvaluatorSource* evaluator(Device device) override {
    return Gpu::of(device.info()).matrix_unit() == MatrixUnit::none ? nullptr : &kWarpEvaluator;
  }

  // Weights that take less than half of the L1 cache stay there, though a kernel's own data pass
  // through it. A copy of larger ones leaves room for one group on a multiprocessor, which must
  // then have warps enough to keep it busy.
  std::optional<nn::Staging> staging(Device device, LaunchShape shape, i64 bytes) override {
    constexpr int kFewestMembers = 256;
    const Gpu gpu = Gpu::of(device.info());
    const bool fits = shape.scratch_bytes >= 0 && shape.scratch_bytes <= gpu.shared_bytes - bytes;
    const bool pays = bytes > gpu.shared_bytes / 2 && shape.group_size >= kFewestMembers;
    if (!fits || !pays) return std::nullopt;
    return nn::Staging{&kStagedWarpEvaluator, gpu.multiprocessors};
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
