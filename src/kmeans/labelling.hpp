// Giving rows to their nearest centres, and what that costs.
#pragma once

#include "kmeans/dataset.hpp"

namespace smalt::kmeans {

template <class T>
class Labelling {
 public:
  explicit Labelling(const Dataset<T>& dataset);

  // Takes every row out of its cluster.
  void reset();
  Pass<T> pass(View<const T> centres, Sums sums = {}) const;
  void assign(const Pass<T>& pass) const { assigner_->assign(pass); }

  // One for each of the dataset's spans. `distances` may be empty.
  std::vector<SpanCost<T>> costs(const Pass<T>& pass, View<T> distances) const;
  // In the units of distance() and of scaled weights, where it cannot overflow.
  double scaled_inertia(const Pass<T>& pass) const;
  double unscaled(double inertia) const;

  const Buffer<i32>& progress() const { return progress_; }
  // The next reset() makes new ones.
  Buffer<i32> take_labels() { return std::move(labels_); }

 private:
  const Dataset<T>& dataset_;
  std::unique_ptr<Assigner<T>> assigner_;
  Buffer<i32> labels_;
  Buffer<i32> progress_;
};

// These read only as many labels as it takes to know.
i64 count_distinct(const Queue& queue, const Buffer<i32>& labels, int clusters);
// Whether each of the first's clusters lies within one of the second's.
bool is_same_clustering(const Queue& queue, const Buffer<i32>& first, const Buffer<i32>& second,
                        int clusters);

}  // namespace smalt::kmeans
