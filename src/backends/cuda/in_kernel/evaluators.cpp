// Offers the tensor cores to the networks in users' kernels.
#include "backends/cuda/in_kernel/evaluators.hpp"

#include "backends/cuda/in_kernel/pack.cuh"
#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::cuda {
namespace {

// More weights than this do not stay in the L1 cache, which a kernel's own data pass through.
constexpr i64 kMostCachedBytes = 64 << 10;
// Their copy may leave room for only one group on a multiprocessor, which it must keep busy.
constexpr int kFewestSharers = 256;

class CudaInKernel final : public nn::TunedInKernel {
 public:
  const nn::EvaluatorSource* evaluator(Device device) override {
    return Gpu::of(device.info()).matrix_unit() == MatrixUnit::none ? nullptr : &kWarpEvaluator;
  }

  const nn::EvaluatorSource* staged_evaluator(Device device, LaunchShape shape,
                                              i64 bytes) override {
    const i64 room = device.info().scratchpad_bytes - bytes;
    const bool fits = shape.scratch_bytes >= 0 && shape.scratch_bytes <= room;
    const bool pays = bytes > kMostCachedBytes && shape.group_size >= kFewestSharers;
    return fits && pays ? &kStagedWarpEvaluator : nullptr;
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
