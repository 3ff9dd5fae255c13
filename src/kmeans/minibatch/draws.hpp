// The random choices of mini-batch k-means, each made from the numbers that scikit-learn would use.
#pragma once

#include "kernels/kmeans/assign.hpp"
#include "smalt/minibatch_kmeans.hpp"

namespace smalt::kmeans {

// Rows with replacement, as RandomState.randint gives them.
std::vector<i64> draw_evenly(RandomState& random, i64 rows, i64 count);

// Draws the rows of batches.
template <class T>
class BatchSampler {
 public:
  // The weights may be empty, for equal ones. They are ignored unless `by_weight`.
  BatchSampler(i64 rows, const std::vector<T>& weights, bool by_weight);

  void draw(RandomState& random, std::span<i32> batch) const;
  // What a batch's mean inertia must be multiplied by to estimate that of all the rows.
  double population() const { return population_; }

 private:
  i32 even_row(double uniform) const {
    return static_cast<i32>(uniform * static_cast<double>(rows_));
  }

  i64 rows_;
  bool by_weight_;
  double population_;
  std::vector<double> shares_;  // Cumulative, from 0 to 1. Empty where they are multiples of one.
  std::vector<i32> guide_;      // By even_row(u): the first row that u can fall in.
};

// Chooses a row of the batch for each cluster that is too light, and gives those clusters the
// weight of the lightest other one.
template <class T>
std::vector<Relocation> draw_reassignments(const MiniBatchOptions& options, i64 batch_rows,
                                           std::vector<T>& weights, RandomState& random);

}  // namespace smalt::kmeans
