// Sculley's mini-batch k-means, with scikit-learn's rules and random draws. See docs/kmeans.md.
#pragma once

#include <variant>

#include "smalt/kmeans.hpp"
#include "smalt/random_state.hpp"

namespace smalt {

struct MiniBatchOptions {
  i64 clusters = 8;
  KMeansOptions::Seeding seeding = KMeansOptions::Seeding::kmeans_plus_plus;
  i64 starts = 1;  // Seedings, of which the best on a sample is kept. partial_fit makes one.
  i64 batch_rows = 1024;
  i64 seeding_rows = 0;  // The size of a seeding's sample; zero means three batches.
  i64 max_epochs = 100;
  double tolerance = 0;  // As in KMeansOptions, for one step. Zero turns the test off.
  // A fit stops after so many steps without a new low in the moving average of the inertia.
  std::optional<i64> patience = 10;
  // Now and then, clusters below this share of the heaviest one's weight move to rows of a batch.
  double reassignment_ratio = 0.01;
  // Whether weights are the rows' chances of being in a batch, as since scikit-learn 1.9. If not,
  // rows are drawn evenly, and weighted within the batch.
  bool draws_by_weight = true;
  // These two are as in KMeansOptions.
  bool float64 = false;
  std::optional<Matrix> given_centres;

  // All of these are optional, run on the calling thread, and may throw to end the call.
  // Replaces seeding: gives centres, row by row, from the rows with these indices.
  std::function<std::vector<double>(const std::vector<i64>& sample, RandomState& random)>
      initial_centres;
  // Ranks the clusters by these weights, lightest first. Without it, ties go by index.
  std::function<std::vector<i64>(const std::vector<double>& weights)> rank;
  // As in KMeansOptions, with steps for iterations.
  std::function<void(const std::string& line)> log;
  std::function<void(i64 done, i64 most)> progress;
  std::function<void()> poll;
};

// All that one call hands on to the next.
struct MiniBatchState {
  // Row by row, in the type of the last call's work. There are none before the first.
  std::variant<std::vector<float>, std::vector<double>> centres;
  std::vector<double> weights;  // That each cluster has taken in.
  i64 rows_since_reassignment = 0;
  RandomState random;
};

struct MiniBatchFit {
  double inertia = 0;  // Of all the rows if labels were asked for; else a fit's estimate of that.
  i64 steps = 0;
};

// Arrays, types, memory and failures are as for KMeans, which can also label with these centres.
class SMALT_API MiniBatchKMeans {
 public:
  using OptionalArray = KMeans::OptionalArray;

  explicit MiniBatchKMeans(MiniBatchOptions options = {}, Device device = Device());

  // Seeds anew, and takes steps on random batches of the rows until it converges.
  MiniBatchFit fit(const ArrayRef& rows, const OptionalArray& weights = {},
                   const OptionalArray& labels = {});
  // One step, with all these rows as its batch. Seeds first if there are no centres yet.
  MiniBatchFit partial_fit(const ArrayRef& rows, const OptionalArray& weights = {},
                           const OptionalArray& labels = {});

  // It may be replaced between calls, to seed the generator or to resume.
  MiniBatchState& state() { return state_; }

 private:
  MiniBatchOptions options_;
  Device device_;
  MiniBatchState state_;
};

}  // namespace smalt
