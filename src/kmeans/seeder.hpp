// Choosing the rows that a start begins from, with the random numbers that scikit-learn would use.
#pragma once

#include <random>

#include "kmeans/survey.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

inline i64 local_trials(const KMeansOptions& options) {
  return options.local_trials > 0 ? options.local_trials
                                  : 2 + static_cast<i64>(std::log(options.clusters));
}

template <class T>
class Seeder {
 public:
  Seeder(Source<T>& source, const Survey<T>& survey, const KMeansOptions& options)
      : source_(source), survey_(survey), options_(options), generator_(options.seed) {}

  // Successive calls continue one stream of random numbers.
  std::vector<i64> next();

 private:
  std::vector<i64> greedy();
  std::vector<i64> at_random();
  std::vector<double> uniforms(i64 count);

  Source<T>& source_;
  const Survey<T>& survey_;
  const KMeansOptions& options_;
  std::mt19937 generator_;
};

}  // namespace smalt::kmeans
