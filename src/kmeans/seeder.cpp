#include "kmeans/seeder.hpp"

#include <unordered_set>

#include "kmeans/pacer.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {

template <class T>
std::vector<i64> Seeder<T>::next() {
  if (survey_.has_negative_weight()) {
    throw std::invalid_argument(
        "sample_weight has negative values, but seeding needs probabilities that are non-negative; "
        "give the initial centres instead");
  }
  return options_.seeding == KMeansOptions::Seeding::random ? at_random() : greedy();
}

template <class T>
std::vector<i64> Seeder<T>::greedy() {
  constexpr i64 kLongestBatch = 64;
  const i64 trials = local_trials(options_);
  const auto contest = source_.contest(uniforms(1 + (options_.clusters - 1) * trials), trials);
  Pacer pacer(source_.device(), kLongestBatch);
  for (i64 round = 0, pause = 0; round < options_.clusters; ++round) {
    if (round == pause) {
      source_.queue().synchronize();
      source_.poll()();
      pause += pacer.next_batch();
    }
    contest->round(round == 0 ? 1 : trials);
  }
  return contest->seeds();
}

// NumPy's weighted choice without replacement: draw all that are missing, and drop the repeats.
template <class T>
std::vector<i64> Seeder<T>::at_random() {
  std::vector<i64> seeds;
  std::unordered_set<i64> seen;
  while (std::ssize(seeds) < options_.clusters) {
    for (const i64 row : source_.draw(uniforms(options_.clusters - std::ssize(seeds)), seeds)) {
      if (row < 0) {
        throw std::invalid_argument(concat("only ", seeds.size(), " rows have a non-zero weight, ",
                                           "but random seeding needs ", options_.clusters));
      }
      if (seen.insert(row).second) seeds.push_back(row);
    }
    source_.poll()();
  }
  return seeds;
}

template <class T>
std::vector<double> Seeder<T>::uniforms(i64 count) {
  std::vector<double> numbers(count);
  if (options_.random) {
    options_.random(numbers);
    return numbers;
  }
  for (double& number : numbers) {
    const u64 upper = generator_() >> 5;
    number = static_cast<double>(upper << 26 | generator_() >> 6) * 0x1p-53;
  }
  return numbers;
}

template class Seeder<float>;
template class Seeder<double>;

}  // namespace smalt::kmeans
