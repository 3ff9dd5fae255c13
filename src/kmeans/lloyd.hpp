// Lloyd's iteration, with scikit-learn's rules for stopping and for empty clusters.
#pragma once

#include <array>

#include "kernels/kmeans/update.hpp"
#include "kmeans/labelling.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

template <class T>
struct Solution {
  Buffer<T> centres;
  Buffer<i32> labels;  // Always those of `centres`.
  double scaled_inertia = 0;
  KMeansFit fit;
};

template <class T>
class Lloyd {
 public:
  Lloyd(const Dataset<T>& dataset, const KMeansOptions& options);

  Solution<T> run(Buffer<T> centres);

 private:
  Pass<T> pass(i64 iteration) const;
  void update(i64 iteration, int heaviest) const;
  void conclude(bool relocated) const;
  void resume() const;
  void relocate(i64 iteration) const;
  std::vector<i64> farthest_rows(const Pass<T>& pass, i64 count) const;
  void log(i64 iteration, int state) const;

  const Dataset<T>& dataset_;
  const KMeansOptions& options_;
  Labelling<T> labelling_;
  double tolerance_;
  Buffer<i32> bottoms_;
  Buffer<i64> words_;
  int depth_;
  Buffer<ClusterUpdate<T>> updates_;
  std::array<Buffer<T>, 2> centres_;  // Iteration i reads centres_[i % 2].
};

}  // namespace smalt::kmeans
