// The float16 copies' frame: the job's own, or one for each of several regions.
#pragma once

#include "backends/cuda/kmeans/planner.hpp"
#include "kmeans/algorithm/regions.hpp"

namespace smalt::cuda {

template <class T>
class HalfFrame {
 public:
  HalfFrame(const Queue& queue, const kmeans::Frame<T>& frame,
            const kmeans::FilterBound<float>& bound,
            const std::optional<kmeans::Regions<T>>& regions)
      : frame_(frame), bound_(bound) {
    if (!regions) return;
    find_ = &shared_kernel(find_regions_kernel(dtype_of<T>));
    origins_ = Buffer<T>(queue, regions->origins);
    frame_ = {origins_.view(), regions->scale};
    bound_.range = regions->range;
    reach_ = regions->reach();
  }

  const kmeans::FilterBound<float>& bound() const { return bound_; }
  T scale() const { return frame_.scale; }

  // Fills in the frame's part of `arguments`, and launches that kernel.
  void round(const Queue& queue, const Kernel& kernel, int lanes,
             kmeans::RoundToHalves<T> arguments) const {
    const DeviceInfo& device = queue.device().info();
    const Buffer<u8> regions(queue, find_ ? arguments.points.rows : 0);
    arguments.frame = frame_;
    arguments.range = bound_.range;
    arguments.regions = regions.view();
    if (find_) {
      queue.launch(*find_,
                   kmeans::FindRegions<T>{arguments.points, frame_.origin, frame_.scale, reach_,
                                          regions.view()},
                   shape_for_items(device, arguments.points.rows * kRegionLanes));
    }
    queue.launch(kernel, arguments, shape_for_items(device, arguments.count * lanes));
  }

 private:
  kmeans::Frame<T> frame_;
  kmeans::FilterBound<float> bound_;
  const Kernel* find_ = nullptr;
  T reach_ = 0;
  Buffer<T> origins_;
};

}  // namespace smalt::cuda
