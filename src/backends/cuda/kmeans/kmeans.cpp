// Launches the tuned KMeans kernels.
#include "backends/cuda/kmeans/arguments.cuh"
#include "backends/cuda/kmeans/planner.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::cuda {
namespace {

using kmeans::Job;
using kmeans::Pass;

template <class T>
KMeansShape shape_of(const Job<T>& job) {
  return {dtype_of<T>, job.data.rows.dtype, job.data.columns(), job.clusters};
}

bool admits(const KernelSource& kernel) {
  constexpr i64 kMostKernels = 4096;
  static auto& quota = *new KernelQuota(kMostKernels);
  return quota.admits(kernel);
}

// One wave of a kernel's blocks, or fewer, with room for a LabelWriter's sums if they fit beside
// `scratch_bytes`.
template <class T>
LaunchShape shape_with_local_sums(const Job<T>& job, const Pass<T>& pass,
                                  const KernelSource& kernel, i64 tasks, i64 scratch_bytes) {
  const DeviceInfo& device = job.device();
  const i64 groups = std::min<i64>(tasks, device.compute_units * kernel.groups_per_unit);
  const i64 available = device.scratchpad_bytes / kernel.groups_per_unit - kSpareSharedBytes;
  return {groups, kernel.group_size,
          scratch_bytes + kmeans::local_sums_bytes(pass, groups, available - scratch_bytes)};
}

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
class TensorAssigner final : public kmeans::Assigner<T> {
 public:
  TensorAssigner(const Job<T>& job, TensorPlan plan)
      : job_(job),
        plan_(std::move(plan)),
        round_rows_(shared_kernel(plan_.round_rows)),
        round_centres_(shared_kernel(plan_.round_centres)),
        search_(shared_kernel(plan_.search)),
        resolve_(shared_kernel(plan_.resolve)),
        bound_(kmeans::half_bound(job.data.columns())),
        row_tiles_(ceil_div(job.data.rows.rows, TensorArguments::kRowsPerTile)),
        centre_tiles_(ceil_div(job.clusters, plan_.centres_per_tile)),
        groups_(std::min<i64>(ceil_div(warp_tiles(), warps()),
                              job.device().compute_units * plan_.search.groups_per_unit)),
        roundings_(job.queue, row_tiles_ * TensorArguments::kRowsPerTile),
        rows_(job.queue, roundings_.size() * blocks_per_point()),
        centres_(job.queue, centre_tiles_ * plan_.centres_per_tile * blocks_per_point()),
        extremes_(job.queue, 2),
        lengths_(job.queue, groups_ * warps()),
        entries_(job.queue, round_up(warp_tiles(), lengths_.size()) *
                                TensorArguments::kRowsPerWarp * TensorArguments::Entry::kWords),
        slicer_(kmeans::row_slicer(job, i64{1} << 37)) {
    reload();
  }

  void reload() override {
    job_.queue.launch(round_rows_,
                      kmeans::RoundToHalves<T>{job_.data.rows,
                                               roundings_.size(),
                                               job_.frame,
                                               bound_.range,
                                               rows_.view(),
                                               roundings_.view(),
                                               {}},
                      shape_for_items(job_.device(), 4 * roundings_.size()));
  }

  void assign(const Pass<T>& pass) override {
    const Queue& queue = job_.queue;
    const i64 padded = centre_tiles_ * plan_.centres_per_tile;
    const Matrix centres =
        Matrix::row_major(pass.centres.values.data(), pass.centres.count, pass.centres.columns);
    queue.fill(extremes_.data(), 0, extremes_.bytes());
    queue.launch(
        round_centres_,
        kmeans::RoundToHalves<T>{
            centres, padded, job_.frame, bound_.range, centres_.view(), {}, extremes_.view()},
        shape_for_items(job_.device(), padded * plan_.centre_lanes));
    slicer_.run(queue, job_.poll, pass.data.rows.rows,
                [&](i64 first, i64 count) { search(pass.slice(first, count), first); });
  }

 private:
  // For a slice of the pass that begins at row `first`.
  void search(const Pass<T>& pass, i64 first) const {
    const i64 tiles = ceil_div(pass.data.rows.rows, TensorArguments::kRowsPerTile);
    const i64 padded = tiles * TensorArguments::kRowsPerTile;
    const i64 groups = std::min(groups_, ceil_div(tiles * kSearchWarps, warps()));
    const kmeans::Shortlists lists{entries_.view(), lengths_.view().slice(0, groups * warps()),
                                   entries_.size() / lengths_.size()};
    job_.queue.launch(
        search_,
        TensorArguments{rows_.view().slice(first * blocks_per_point(), padded * blocks_per_point()),
                        centres_.view(), roundings_.view().slice(first, padded),
                        extremes_.view().template as<const float>(), pass.labels, pass.progress,
                        bound_, lists, static_cast<int>(tiles)},
        {groups, plan_.search.group_size, plan_.scratch_bytes});
    job_.queue.launch(resolve_, kmeans::ResolveShortlists<T>{pass, lists},
                      shape_with_local_sums(job_, pass, plan_.resolve, lists.lengths.size(), 0));
  }

  i64 warps() const { return plan_.search.group_size / 32; }
  i64 warp_tiles() const { return row_tiles_ * kSearchWarps; }
  i64 blocks_per_point() const {
    return kmeans::half_columns(job_.data.columns()) / kmeans::HalfBlock::kColumns;
  }

  const Job<T>& job_;
  TensorPlan plan_;
  const Kernel& round_rows_;
  const Kernel& round_centres_;
  const Kernel& search_;
  const Kernel& resolve_;
  kmeans::FilterBound<float> bound_;
  i64 row_tiles_;
  i64 centre_tiles_;
  i64 groups_;
  Buffer<kmeans::RowRounding> roundings_;
  Buffer<kmeans::HalfBlock> rows_;
  Buffer<kmeans::HalfBlock> centres_;
  Buffer<u32> extremes_;
  Buffer<u32> lengths_;
  Buffer<u32> entries_;
  kmeans::Slicer slicer_;
};

template <class T>
class TunedKMeans final : public kmeans::Tuned<T> {
 public:
  std::unique_ptr<kmeans::Assigner<T>> assigner(const Job<T>& job) const override {
    const Gpu gpu = Gpu::of(job.device());
    const KMeansShape shape = shape_of(job);
    if (auto plan = plan_direct(gpu, shape)) {
      if (!admits(plan->search)) return nullptr;
      return std::make_unique<DirectAssigner<T>>(job, std::move(*plan));
    }
    if (auto plan = plan_tensor(gpu, shape)) {
      if (!admits(plan->search) || !admits(plan->resolve)) return nullptr;
      return std::make_unique<TensorAssigner<T>>(job, std::move(*plan));
    }
    const KernelSource teams = assign_by_teams(shape);
    if (!admits(teams)) return nullptr;
    return std::make_unique<kmeans::ExhaustiveAssigner<T>>(job, shared_kernel(teams));
  }

  kmeans::Substitute substitute(kmeans::Step step, const Job<T>& job) const override {
    const KernelSource source = plan_step(step, shape_of(job));
    return {admits(source) ? &shared_kernel(source) : nullptr};
  }
};

const backend::RegisterExtension<kmeans::Tuned<float>, TunedKMeans<float>> kFloat32;
const backend::RegisterExtension<kmeans::Tuned<double>, TunedKMeans<double>> kFloat64;

}  // namespace
}  // namespace smalt::cuda
