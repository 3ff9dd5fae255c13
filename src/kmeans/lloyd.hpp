// Lloyd's iteration, with scikit-learn's rules for stopping and for empty clusters.
#pragma once

#include <array>

#include "kernels/kmeans/update.hpp"
#include "kmeans/survey.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

template <class T>
struct Solution {
  Buffer<T> centres;
  double scaled_inertia = 0;
  KMeansFit fit;
};

template <class T>
class Lloyd {
 public:
  Lloyd(const Source<T>& source, const Survey<T>& survey, Labelling<T>& labelling,
        const KMeansOptions& options);

  // Leaves the labelling with the labels of the solution's centres.
  Solution<T> run(Buffer<T> centres);

 private:
  // Without rows or labels, which are the labelling's.
  Pass<T> pass(i64 iteration) const;
  void update(i64 iteration, int heaviest) const;
  void conclude(bool relocated) const;
  void resume() const;
  void relocate(i64 iteration) const;
  void log(i64 iteration, int state) const;

  const Source<T>& source_;
  const Units<T>& units_;
  Labelling<T>& labelling_;
  const KMeansOptions& options_;
  double tolerance_;
  Buffer<i32> bottoms_;
  Buffer<i64> words_;
  int depth_;
  Buffer<ClusterUpdate<T>> updates_;
  std::array<Buffer<T>, 2> centres_;  // Iteration i reads centres_[i % 2].
};

}  // namespace smalt::kmeans
