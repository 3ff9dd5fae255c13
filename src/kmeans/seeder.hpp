// Choosing the rows that a start begins from, with the random numbers that scikit-learn would use.
#pragma once

#include <random>

#include "kernels/kmeans/seeding.hpp"
#include "kmeans/dataset.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

template <class T>
class Seeder {
 public:
  Seeder(const Dataset<T>& dataset, const KMeansOptions& options)
      : dataset_(dataset),
        options_(options),
        generator_(options.seed),
        draw_seeds_(dataset.substitute(Step::draw_seeds)) {}

  // Successive calls continue one stream of random numbers.
  std::vector<i64> next();

 private:
  std::vector<i64> greedy();
  std::vector<i64> at_random();
  Buffer<Wide<T>> uniforms(i64 count);
  void weigh(const Urn<T>& urn) const;
  void draw(const DrawSeeds<T>& kernel) const;

  const Dataset<T>& dataset_;
  const KMeansOptions& options_;
  std::mt19937 generator_;
  Substitute draw_seeds_;
};

}  // namespace smalt::kmeans
