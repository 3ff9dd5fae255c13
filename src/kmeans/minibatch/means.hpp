// What a mini-batch step works on: a copy of some rows, and the clusters' running means.
#pragma once

#include "kernels/kmeans/minibatch/step.hpp"
#include "kmeans/resident/labelling.hpp"

namespace smalt::kmeans {

// A row-major copy of chosen rows, in the work's type.
template <class T>
class RowCopy {
 public:
  // Kernels read `input` where they can reach it, and else the host does.
  RowCopy(const Queue& queue, const Input& input, i64 count, bool with_weights)
      : queue_(queue),
        input_(input),
        count_(count),
        rows_(queue, count * input.rows.matrix.columns),
        weights_(queue, with_weights && input.weights ? count : 0) {}

  Input input() const {
    Input copy{{rows_.matrix(count_, input_.rows.matrix.columns), queue_}};
    if (weights_.size() > 0) copy.weights = ArrayRef{weights_.matrix(count_, 1), queue_};
    return copy;
  }

  // Takes the same indices on the host and on the device. Sets any labels to -1.
  void gather(std::span<const i32> indices, View<const i32> on_device, View<i32> labels) const {
    const DeviceInfo& device = queue_.device().info();
    if (device.uses_host_memory ||
        (input_.rows.queue &&
         (weights_.size() == 0 || (input_.weights && input_.weights->queue)))) {
      const Data<T> data{input_.rows.matrix, input_.weights ? input_.weights->matrix : Matrix{}};
      queue_.launch(GatherBatch<T>{data, on_device, rows_.view(), weights_.view(), labels},
                    shape_for_items(device, rows_.size()));
      return;
    }
    const std::vector<i64> rows(indices.begin(), indices.end());
    queue_.upload(rows_.data(), read_rows<T>(queue_, input_, rows).data(), rows_.bytes());
    if (weights_.size() > 0) {
      queue_.upload(weights_.data(), read_weights<T>(queue_, input_, rows).data(),
                    weights_.bytes());
    }
    if (!labels.empty()) queue_.fill(labels.data(), 0xff, labels.size() * i64{sizeof(i32)});
  }

  void gather(const std::vector<i64>& rows) const {
    const std::vector<i32> indices(rows.begin(), rows.end());
    gather(indices, Buffer<i32>(queue_, indices).view(), {});
  }

 private:
  Queue queue_;
  Input input_;
  i64 count_;
  Buffer<T> rows_;
  Buffer<T> weights_;
};

template <class T>
struct RunningMeans {
  RunningMeans(const Queue& queue, const std::vector<T>& host_centres,
               const std::vector<T>& host_weights)
      : centres(queue, host_centres),
        weights(queue, host_weights),
        tallies(queue, weights.size()) {}

  Centres<T> view() const {
    return {centres.view(), static_cast<int>(weights.size()),
            static_cast<int>(centres.size() / weights.size())};
  }

  // Takes in a dataset's rows, unless `progress` says that the fit has stopped.
  void absorb(const Dataset<T>& batch, View<const i32> labels, View<const i32> progress,
              T shift_scale = 1) {
    constexpr i64 kFewMembers = 128;
    constexpr i64 kManyMembers = 512;
    const DeviceInfo& device = batch.job().device();
    const i64 clusters = weights.size();
    if (order_.size() < labels.size()) order_ = Buffer<i32>(batch.queue(), labels.size());
    LaunchShape shape =
        shape_for_tasks(device, clusters, batch.rows() * (batch.columns() + clusters / 8));
    if (device.throughput.needs_many_members()) shape.groups = clusters;
    // A cluster has one group, so with few clusters only large groups fill the device.
    const i64 members = clusters > 2 * device.compute_units ? kFewMembers : kManyMembers;
    shape.group_size = std::clamp<int>(members, device.min_group_size, device.max_group_size);
    shape.scratch_bytes = shape.group_size * i64{sizeof(T)};
    batch.queue().launch(
        AbsorbBatch<T>{batch.job().data, labels, order_.view(), centres.view(), weights.view(),
                       tallies.view(), progress, shift_scale, batch.units().is_wide != 0},
        shape);
  }

  Buffer<T> centres;
  Buffer<T> weights;
  Buffer<ClusterTally<T>> tallies;

 private:
  Buffer<i32> order_;
};

}  // namespace smalt::kmeans
