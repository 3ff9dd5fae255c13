// Choosing the rows that a start begins from, with the random numbers that scikit-learn would use.
#pragma once

#include <random>

#include "kmeans/algorithm/survey.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

inline i64 local_trials(const KMeansOptions& options) {
  return options.local_trials > 0 ? options.local_trials
                                  : 2 + static_cast<i64>(std::log(options.clusters));
}

template <class T>
class Seeder {
 public:
  Seeder(const Survey<T>& survey, const KMeansOptions& options)
      : survey_(survey), options_(options), generator_(options.seed) {}

  // Gives the same rows again, from any source of them, until advance() is called.
  std::vector<i64> choose(Source<T>& source);
  // Goes on to the next start, in one stream of random numbers.
  void advance() { numbers_.clear(); }

 private:
  // Empty if the arithmetic's range does not suffice.
  std::vector<i64> greedy(Source<T>& source, bool unbounded);
  std::vector<i64> at_random(Source<T>& source);
  // Of this start's numbers.
  std::vector<double> uniforms(i64 first, i64 count);

  const Survey<T>& survey_;
  const KMeansOptions& options_;
  std::mt19937 generator_;
  std::vector<double> numbers_;
};

}  // namespace smalt::kmeans
