// The float16 copies' frame: the job's own, or one for each of several regions.
#pragma once

#include "backends/cuda/kmeans/planner.hpp"
#include "kmeans/algorithm/regions.hpp"

namespace smalt::cuda {

template <class T>
class HalfFrame {
 public:
  HalfFrame(const kmeans::Job<T>& job, const kmeans::FilterBound<float>& bound,
            const KernelSource& find_regions, const std::optional<kmeans::Regions<T>>& regions,
            i64 most_centres)
      : job_(job), frame_(job.frame), bound_(bound) {
    if (!regions) return;
    find_ = &shared_kernel(find_regions);
    origins_ = Buffer<T>(job.queue, regions->origins);
    frame_ = {origins_.view(), regions->scale};
    bound_.range = regions->range;
    reach_ = regions->reach();
    regions_ = Buffer<u8>(job.queue, std::max<i64>(job.data.rows.rows, most_centres));
  }

  const kmeans::FilterBound<float>& bound() const { return bound_; }
  T scale() const { return frame_.scale; }

  // Fills in the frame's part of `arguments`, and launches that kernel.
  void round(const Kernel& kernel, int lanes, kmeans::RoundToHalves<T> arguments) const {
    arguments.frame = frame_;
    arguments.range = bound_.range;
    arguments.regions = regions_.view();
    if (find_) {
      job_.queue.launch(
          *find_,
          kmeans::FindRegions<T>{arguments.points, frame_.origin, frame_.scale, reach_,
                                 regions_.view()},
          shape_for_items(job_.device(), arguments.points.rows * TensorPlan::kRegionLanes));
    }
    job_.queue.launch(kernel, arguments, shape_for_items(job_.device(), arguments.count * lanes));
  }

 private:
  const kmeans::Job<T>& job_;
  kmeans::Frame<T> frame_;
  kmeans::FilterBound<float> bound_;
  const Kernel* find_ = nullptr;
  T reach_ = 0;
  Buffer<T> origins_;
  Buffer<u8> regions_;
};

}  // namespace smalt::cuda
