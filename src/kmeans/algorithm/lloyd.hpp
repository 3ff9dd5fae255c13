// Lloyd's iteration, with scikit-learn's rules for stopping and for empty clusters.
#pragma once

#include <array>

#include "kernels/kmeans/update.hpp"
#include "kmeans/algorithm/survey.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

template <class T>
struct Solution {
  Buffer<T> centres;
  Total inertia = 0;
  i64 iterations = 0;
};

template <class T>
class Lloyd {
 public:
  // `tolerance` is of the centres' squared shift.
  Lloyd(const Source<T>& source, const SumsFormat& format, Total tolerance, Labelling<T>& labelling,
        const KMeansOptions& options);

  // Leaves the labelling with the labels of the solution's centres.
  Solution<T> run(Buffer<T> centres);

 private:
  // Without rows or labels, which are the labelling's.
  Pass<T> pass(i64 iteration) const;
  LaunchShape shape_for_centres() const;
  void update(i64 iteration, int heaviest, View<const u8> touched = {}) const;
  // For the cosine metric, scales these centres, which may be the iteration's own.
  void project(i64 iteration, View<T> centres) const;
  void conclude(bool relocated) const;
  void resume() const;
  void relocate(i64 iteration) const;
  void log(i64 iteration, int state) const;

  const Source<T>& source_;
  Labelling<T>& labelling_;
  const KMeansOptions& options_;
  Total tolerance_;
  T shift_scale_;
  Buffer<i32> bottoms_;
  Buffer<i64> words_;
  int depth_;
  Buffer<ClusterUpdate<T>> updates_;
  std::array<Buffer<T>, 2> centres_;  // Iteration i reads centres_[i % 2].
};

}  // namespace smalt::kmeans
