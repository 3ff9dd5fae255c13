// Offers the tensor cores to the networks in users' kernels.
#include "backends/cuda/in_kernel/evaluators.hpp"

#include "backends/cuda/in_kernel/pack.cuh"
#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::cuda {
namespace {

// The largest group whose members can each have every register.
constexpr int kLoneGroupSize = 256;

// A kernel's own data pass through the cache too, so weights get half of it.
bool stays_in_l1(const Gpu& gpu, i64 bytes) { return bytes <= gpu.shared_bytes / 2; }

class CudaInKernel final : public nn::TunedInKernel {
 public:
  const nn::EvaluatorSource* evaluator(Device device) override {
    return Gpu::of(device.info()).matrix_unit() == MatrixUnit::none ? nullptr : &kWarpEvaluator;
  }

  // A copy leaves room for one group on a multiprocessor, which must have warps enough to keep it
  // busy.
  std::optional<nn::Staging> staging(Device device, LaunchShape shape, i64 bytes) override {
    const Gpu gpu = Gpu::of(device.info());
    const bool fits = shape.scratch_bytes >= 0 && shape.scratch_bytes <= gpu.shared_bytes - bytes;
    const bool pays = !stays_in_l1(gpu, bytes) && shape.group_size >= kLoneGroupSize;
    if (!fits || !pays) return std::nullopt;
    return nn::Staging{&kStagedWarpEvaluator, gpu.multiprocessors};
  }

  // Weights from the L2 cache must be asked for a dozen loads ahead. The assembler does that only
  // if launch bounds promise it every register; otherwise it keeps two loads in flight.
  int largest_group(Device device, i64 bytes) override {
    return stays_in_l1(Gpu::of(device.info()), bytes) ? 0 : kLoneGroupSize;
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
