// The steps of a mini-batch fit.
//
// A reassignment takes numbers from the stream that the batches are drawn from, and only the device
// knows when one is due. The host therefore speculates that none is: it draws and enqueues a run of
// steps at once. The device halts at a reassignment or at convergence, and the host then rewinds
// the generator to that step. So the draws are scikit-learn's, with one wait for each run.
#pragma once

#include "kmeans/minibatch/draws.hpp"
#include "kmeans/minibatch/means.hpp"

namespace smalt::kmeans {

template <class T>
class MiniBatchSteps {
 public:
  // `input` has the source's rows, where they are quickest to read. `tolerance` is of a step's
  // squared shift.
  MiniBatchSteps(const Source<T>& source, const Input& input, const Units<T>& units,
                 Total tolerance, const MiniBatchOptions& options, RunningMeans<T>& means,
                 RandomState& random);

  // Until the fit converges or runs out of epochs.
  StepRecord<T> run(const BatchSampler<T>& sampler);

 private:
  void enqueue(const BatchSampler<T>& sampler, i64 steps);
  void reassign(i64 step_in_run);
  void conclude(bool reassigned) const;
  void log(const StepRecord<T>& record) const;

  const Source<T>& source_;
  const MiniBatchOptions& options_;
  RunningMeans<T>& means_;
  RandomState& random_;
  T shift_scale_;
  StepRules<T> rules_;
  i64 most_steps_;
  RowCopy<T> sample_;
  Dataset<T> batch_;
  DeviceLabelling<T> labelling_;
  Buffer<StepRecord<T>> record_;
  std::vector<i32> drawn_;            // The rows of this run's batches.
  std::vector<RandomState> rewinds_;  // As each step of the run has left the generator.
};

}  // namespace smalt::kmeans
