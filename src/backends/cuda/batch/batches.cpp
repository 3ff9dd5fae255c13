// Offers the tuned kernels for batches of KMeans problems.
#include "backends/cuda/batch/planner.hpp"
#include "backends/cuda/kmeans/arguments.cuh"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_batches.hpp"

namespace smalt::cuda {
namespace {

bool admits_batch_kernel(const KernelSource& kernel) {
  constexpr i64 kMostKernels = 1024;
  static auto& quota = *new KernelQuota(kMostKernels);
  return quota.admits(kernel);
}

i64 room_of_a_block(const DeviceInfo& device, int groups_per_unit) {
  return device.scratchpad_bytes / groups_per_unit - kSpareSharedBytes;
}

template <class T>
class CudaBatches final : public kmeans::TunedBatches<T> {
 public:
  void improve(kmeans::BatchPlan<T>& plan, const DeviceInfo& device,
               const kmeans::BatchShape& batch) const override {
    const Gpu gpu = Gpu::of(device);
    const KMeansShape shape{dtype_of<T>, dtype_of<T>, batch.columns, batch.clusters};
    plan.seed.scratch_room = room_of_a_block(device, plan.seed.groups_per_unit);
    if (const auto direct = plan_direct(gpu, shape)) {
      using Arguments = DirectArguments<T>;
      const KernelSource kernel = iterate_directly(shape, *direct);
      if (!admits_batch_kernel(kernel)) return;
      plan.iterate = {&shared_kernel(kernel), direct->scratch_bytes,
                      room_of_a_block(device, kernel.groups_per_unit), kernel.groups_per_unit};
      plan.framing = {Arguments::kSlots, 1, Arguments::pitch(batch.columns)};
      plan.rows_per_task = kSearchThreads * Arguments::kScannedPerThread;
      plan.most_work = i64{1} << 31;
    }
  }
};

const backend::RegisterExtension<kmeans::TunedBatches<float>, CudaBatches<float>> kFloat32Batches;
const backend::RegisterExtension<kmeans::TunedBatches<double>, CudaBatches<double>> kFloat64Batches;

}  // namespace
}  // namespace smalt::cuda
