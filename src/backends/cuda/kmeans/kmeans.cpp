// Launches the tuned KMeans kernels.
#include "backends/cuda/kmeans/arguments.cuh"
#include "backends/cuda/kmeans/tensor_assigner.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::cuda {
namespace {

using kmeans::Job;
using kmeans::Pass;

template <class T>
class DirectAssigner final : public kmeans::Assigner<T> {
 public:
  using Arguments = DirectArguments<T>;

  DirectAssigner(const Job<T>& job, DirectPlan plan)
      : job_(job),
        plan_(std::move(plan)),
        search_(shared_kernel(plan_.search)),
        filter_(job, Arguments::kSlots, 1, Arguments::pitch(job.data.columns())),
        slicer_(kmeans::row_slicer(job, i64{1} << 35)) {}

  void assign(const Pass<T>& pass) override {
    const kmeans::NativeSearch<T> whole = filter_.prepare(pass);
    slicer_.run(job_.queue, job_.poll, pass.data.rows.rows, [&](i64 first, i64 count) {
      const Arguments part{whole.slice(first, count)};
      const i64 tasks = ceil_div(count, kSearchThreads * Arguments::kScannedPerThread);
      job_.queue.launch(
          search_, part,
          shape_with_local_sums(job_, part.pass, plan_.search, tasks, plan_.scratch_bytes));
    });
  }

 private:
  const Job<T>& job_;
  DirectPlan plan_;
  const Kernel& search_;
  kmeans::NativeFilter<T> filter_;
  kmeans::Slicer slicer_;
};

template <class T>
class TunedKMeans final : public kmeans::Tuned<T> {
 public:
  std::unique_ptr<kmeans::Assigner<T>> assigner(const Job<T>& job) const override {
    const Gpu gpu = Gpu::of(job.device());
    const KMeansShape shape = shape_of(job);
    if (auto plan = plan_direct(gpu, shape)) {
      if (!is_within_quota(plan->search)) return nullptr;
      return std::make_unique<DirectAssigner<T>>(job, std::move(*plan));
    }
    if (uses_tensor_cores(gpu, shape)) return tensor_assigner(job);
    const KernelSource teams = assign_by_teams(shape);
    if (!is_within_quota(teams)) return nullptr;
    return std::make_unique<kmeans::ExhaustiveAssigner<T>>(job, shared_kernel(teams));
  }

  kmeans::Workspace workspace(const DeviceInfo& device, int columns, int clusters) const override {
    const Gpu gpu = Gpu::of(device);
    const KMeansShape shape{dtype_of<T>, dtype_of<T>, columns, clusters};
    if (uses_tensor_cores(gpu, shape)) return tensor_workspace(shape);
    if (!prefers_direct(gpu, shape)) return {};
    using Arguments = DirectArguments<T>;
    return kmeans::NativeFilter<T>::workspace(columns, clusters, Arguments::kSlots,
                                              Arguments::pitch(columns));
  }

  std::vector<const Kernel*> assigner_kernels(const Job<T>& job) const override {
    const auto plan = plan_direct(Gpu::of(job.device()), shape_of(job));
    if (!plan) return tensor_kernels(job);
    if (!is_within_quota(plan->search)) return {};
    return {&shared_kernel(plan->search), &kernel_of<kmeans::FrameCentres<T>>(),
            &kernel_of<kmeans::MeasureDrift<T>>()};
  }

  bool flags_nonfinite(const Job<T>& job) const override {
    const auto plan = plan_tensor(Gpu::of(job.device()), shape_of(job));
    return plan && is_within_quota(plan->search);
  }

  kmeans::Substitute substitute(kmeans::Step step, const Job<T>& job) const override {
    const KernelSource source = plan_step(step, shape_of(job));
    return {is_within_quota(source) ? &shared_kernel(source) : nullptr};
  }
};

const backend::RegisterExtension<kmeans::Tuned<float>, TunedKMeans<float>> kFloat32;
const backend::RegisterExtension<kmeans::Tuned<double>, TunedKMeans<double>> kFloat64;

}  // namespace
}  // namespace smalt::cuda
