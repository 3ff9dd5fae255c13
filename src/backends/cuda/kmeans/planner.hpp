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
};

struct DirectPlan {
  KernelSource search;
  i64 scratch_bytes;  // Besides the LabelWriter's.
};

struct TensorPlan {
  KernelSource round_rows;
  KernelSource round_centres;
  KernelSource search;
  KernelSource resolve;
  int centres_per_tile;
  int centre_lanes;  // That round one centre.
  i64 scratch_bytes;
};

// At most one of these has a plan. Without one, assign_by_teams tries every centre.
std::optional<DirectPlan> plan_direct(const Gpu& gpu, const KMeansShape& shape);
std::optional<TensorPlan> plan_tensor(const Gpu& gpu, const KMeansShape& shape);

// Portable kernels, compiled for the rows' type and width, some with several lanes to a row.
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

}  // namespace smalt::cuda
