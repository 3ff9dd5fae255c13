// What a back end may offer in place of the portable kernels of seeding.
#pragma once

#include "kernels/kmeans/seeding/walk.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::kmeans {

// A filter for one job's rows. It must mark every pair that mark_threshold() allows, and should
// mark few others. Which of those it marks changes no seed.
class Marker {
 public:
  virtual ~Marker() = default;
  // Writes all the marks of the pool's candidates. The rows' distances are to so many seeds.
  virtual void mark(const Marking& marking, i64 seeds) = 0;
};

// A filter for seeding that keeps scikit-learn's draws, and so cannot pool its candidates.
template <class T>
class TrialMarker {
 public:
  virtual ~TrialMarker() = default;
  // Marks at least the rows that one of the points is nearer to than `closest`, and returns how
  // many it has marked. The points and the distances have the job's scale.
  virtual i64 mark(const Points<T>& points, View<const T> closest, View<u8> marks) = 0;
};

// The kernels that call measure(). They must share one team, so that they agree to the bit.
struct MeasuringKernels {
  const Kernel* find_rejections = &kernel_of<FindRejections<>>();
  const Kernel* try_candidates = &kernel_of<TryCandidates<>>();
  const Kernel* measure_pairs = &kernel_of<MeasurePairs<>>();
  int team_size = 1;
};

class TunedSeeding {
 public:
  static constexpr const char* kName = "kmeans.seeding";

  virtual ~TunedSeeding() = default;
  // Null leaves the work to MarkRows. The job outlives the marker.
  virtual std::unique_ptr<Marker> marker(const Job<float>& job) const = 0;
  // The most that such a Marker holds for pools of up to so many candidates, whatever the values.
  // The memory budget relies on it.
  virtual Workspace workspace(const DeviceInfo& device, int columns, int candidates) const = 0;
  // As Tuned::assigner_kernels.
  virtual std::vector<const Kernel*> marker_kernels(const Job<float>& /*job*/) const { return {}; }
  virtual MeasuringKernels measuring_kernels(int /*columns*/) const { return {}; }

  // These serve seeding that takes one round at a time. `work` is float32 or float64.
  // A kernel that takes MeasureTrials' arguments. Without one, wide rows are tried like others.
  virtual Substitute measure_trials(DType /*work*/, i64 /*columns*/, i64 /*points*/) const {
    return {};
  }
  // One that takes TrySeedsUnbounded's.
  virtual Substitute try_unbounded(DType /*work*/, i64 /*columns*/) const { return {}; }
  // Null if it would not repay, or would hold more than `room` bytes. The job outlives the marker.
  virtual std::unique_ptr<TrialMarker<float>> trial_marker(const Job<float>& /*job*/,
                                                           i64 /*room*/) const {
    return nullptr;
  }
  virtual std::unique_ptr<TrialMarker<double>> trial_marker(const Job<double>& /*job*/,
                                                            i64 /*room*/) const {
    return nullptr;
  }
};

// As row_slicer(), for rows that are compared with a pool. Marking costs much the same on any
// values.
inline Slicer pool_slicer(Job<float> job, i64 products_per_unit) {
  job.clusters = kMostCandidates;
  return row_slicer(job, products_per_unit, 1);
}

}  // namespace smalt::kmeans
