// Choosing the rows that a start begins from, with the random numbers that scikit-learn would use.
#pragma once

#include <random>

#include "kmeans/algorithm/pooled.hpp"
#include "kmeans/algorithm/survey.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

inline i64 local_trials(const KMeansOptions& options) {
  return options.local_trials > 0 ? options.local_trials
                                  : 2 + static_cast<i64>(std::log(options.clusters));
}

// Whether k-means++ draws its trials in pools. If not, it takes one round at a time, and picks the
// rows that scikit-learn would. This depends on nothing but the whole problem's size.
inline bool pools_candidates(const Problem& problem, DType work, const KMeansOptions& options) {
  constexpr double kMostUnpooledWork = 0x1p27;
  // With few columns a round's pass is quick, and it takes more rounds to repay a pool.
  constexpr i64 kOverheadColumns = 16;
  constexpr i64 kLeastWorkPerRow = 4096;
  const bool is_large =
      (problem.columns + kOverheadColumns) * problem.clusters >= kLeastWorkPerRow &&
      problem.clusters >= kFewestPooledClusters &&
      static_cast<double>(problem.rows) * problem.columns * problem.clusters > kMostUnpooledWork;
  return work == DType::float32 && local_trials(options) <= kMostPooledTrials &&
         options.pooled.value_or(is_large);
}

// The next number of numpy.random.RandomState.random_sample.
inline double next_uniform(std::mt19937& generator) {
  const u64 upper = generator() >> 5;
  return static_cast<double>(upper << 26 | generator() >> 6) * 0x1p-53;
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
  std::vector<i64> pooled(Source<T>& source);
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
