// Chooses the tuned KMeans kernels from a problem's shape. It needs no GPU.
#pragma once

#include <mutex>
#include <optional>
#include <unordered_set>

#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::cuda {

// Left unclaimed in each block's share, for the driver and for collectives.
inline constexpr i64 kSpareSharedBytes = 2048;

struct KMeansShape {
  DType work;  // float32 or float64.
  DType rows;
  int columns;
  int clusters;
  bool are_adjacent = false;  // Whether a row's values lie next to each other.
  bool has_regions = false;   // See kernels/kmeans/regions.hpp.
  bool shuns_direct = false;  // Asks for tensor cores however few the columns are.
};

template <class T>
KMeansShape shape_of(const kmeans::Job<T>& job) {
  const Matrix& rows = job.data.rows;
  return {dtype_of<T>, rows.dtype, job.data.columns(), job.clusters, rows.column_stride == 1};
}

struct DirectPlan {
  KernelSource search;
  i64 scratch_bytes;  // Besides the LabelWriter's.
};

// Beyond a few columns only `search` is compiled for their number, and then for 16 numbers at once.
struct TensorPlan {
  KernelSource round_rows;
  KernelSource describe;
  KernelSource round_centres;
  KernelSource search;
  KernelSource resolve;
  std::optional<KernelSource> rescore;  // If a block's rows fit in shared memory.
  KernelSource settle;
  kmeans::FilterBound<float> bound;
  int half_columns;
  int rows_per_tile;
  int centres_per_tile;
  int row_lanes;     // That round one row,
  int centre_lanes;  // and one centre.
  i64 scratch_bytes;
};

struct MovePlan {
  KernelSource place;
  KernelSource sort;
  KernelSource sum;
};

// At most one of these holds, and has a plan. Otherwise assign_by_teams tries every centre.
bool prefers_direct(const Gpu& gpu, const KMeansShape& shape);
bool uses_tensor_cores(const Gpu& gpu, const KMeansShape& shape);
std::optional<DirectPlan> plan_direct(const Gpu& gpu, const KMeansShape& shape);
std::optional<TensorPlan> plan_tensor(const Gpu& gpu, const KMeansShape& shape);
// kmeans::FindRegions, with so many lanes to a point.
inline constexpr int kRegionLanes = 8;
KernelSource find_regions_kernel(DType work);
// For sums of that depth.
MovePlan plan_moves(const KMeansShape& shape, int depth);

// One wave of a kernel's blocks, or fewer, with room for a LabelWriter's sums if they fit beside
// `scratch_bytes`.
template <class T>
LaunchShape shape_with_local_sums(const kmeans::Job<T>& job, const kmeans::Pass<T>& pass,
                                  const KernelSource& kernel, i64 tasks, i64 scratch_bytes) {
  const DeviceInfo& device = job.device();
  const i64 groups = std::min<i64>(tasks, device.compute_units * kernel.groups_per_unit);
  const i64 available = device.scratchpad_bytes / kernel.groups_per_unit - kSpareSharedBytes;
  return {groups, kernel.group_size,
          scratch_bytes + kmeans::local_sums_bytes(pass, groups, available - scratch_bytes)};
}

// Portable kernels, compiled for the rows' type, some with several lanes to a row.
KernelSource assign_by_teams(const KMeansShape& shape);
KernelSource plan_step(kmeans::Step step, const KMeansShape& shape);

// Loaded code stays for as long as the process, so only so many kernels are compiled for shapes.
class KernelQuota {
 public:
  explicit KernelQuota(i64 most) : most_(most) {}

  // Warns when it first refuses one.
  bool admits(const KernelSource& kernel);

 private:
  i64 most_;
  std::mutex mutex_;
  std::unordered_set<std::string> types_;
  bool has_warned_ = false;
};

// Asks the process's own KernelQuota.
bool is_within_quota(const KernelSource& kernel);

}  // namespace smalt::cuda
