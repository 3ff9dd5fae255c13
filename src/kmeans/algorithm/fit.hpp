// A whole fit, on any source.
#pragma once

#include "kmeans/algorithm/seeder.hpp"

namespace smalt::kmeans {

template <class Result, class T>
struct WithCentres {
  Result result;
  std::vector<T> centres;
};

// Keeps its progress on the host. After a failed allocation either call may be made again, with
// another source of the same rows, and then gives what it would have given.
template <class T>
class Fit {
 public:
  Fit(const Survey<T>& survey, const KMeansOptions& options);

  // The best of the starts. The labels must have consecutive addresses.
  WithCentres<KMeansFit, T> run(Source<T>& source, const std::optional<ArrayRef>& labels);
  // Seeding alone.
  WithCentres<std::vector<i64>, T> seed(Source<T>& source);

 private:
  Buffer<T> initial_centres(Source<T>& source);
  // Moves on to the next start's initial centres.
  void advance();
  // Takes all the starts as one batch, if the rows suit that. It leaves the labels to run().
  void run_jointly(Source<T>& source);

  const Survey<T>& survey_;
  const KMeansOptions& options_;
  Seeder<T> seeder_;
  std::optional<Total> tolerance_;
  i64 start_ = 0;
  std::vector<T> given_;   // This start's initial centres, if the caller has given them.
  std::vector<T> chosen_;  // Those of the first starts, if they were chosen for a batch.
  WithCentres<KMeansFit, T> best_;
  Total least_inertia_ = 0;
};

}  // namespace smalt::kmeans
