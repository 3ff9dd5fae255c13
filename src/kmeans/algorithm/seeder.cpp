#include "kmeans/algorithm/seeder.hpp"

#include <unordered_set>

#include "smalt/backend/pacer.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {

template <class T>
std::vector<i64> Seeder<T>::choose(Source<T>& source) {
  if (survey_.has_negative_weight()) {
    throw std::invalid_argument(
        "sample_weight has negative values, but seeding needs probabilities that are non-negative; "
        "give the initial centres instead");
  }
  if (options_.seeding == KMeansOptions::Seeding::random) return at_random(source);
  std::vector<i64> seeds = pools_candidates(source.problem(), dtype_of<T>, options_)
                               ? pooled(source)
                               : greedy(source, false);
  if (seeds.empty()) seeds = greedy(source, true);
  // Once every row that has a weight lies on a seed, scikit-learn repeats the first.
  if (std::ranges::min(seeds) < 0)
    std::ranges::replace(seeds, -1, source.draw(std::vector{0.0}, {})[0]);
  return seeds;
}

// It takes as many numbers as scikit-learn would, so that later users of the stream get the same.
template <class T>
std::vector<i64> Seeder<T>::pooled(Source<T>& source) {
  const i64 trials = local_trials(options_);
  return pooled_seeds(*source.pooled_seeding(), source.problem().rows, options_.clusters,
                      static_cast<int>(trials), uniforms(0, 1 + (options_.clusters - 1) * trials),
                      source.poll());
}

template <class T>
std::vector<i64> Seeder<T>::greedy(Source<T>& source, bool unbounded) {
  constexpr i64 kLongestBatch = 64;
  const i64 trials = local_trials(options_);
  const auto greedy_seeding =
      source.greedy_seeding(uniforms(0, 1 + (options_.clusters - 1) * trials), trials, unbounded);
  // The potential only falls, so each look vouches for all the rounds before it.
  const auto has_underflowed = [&] {
    return !unbounded && survey_.units().is_wide &&
           !is_reliable<T>(greedy_seeding->potential(), source.problem());
  };
  Pacer pacer(source.device(), kLongestBatch);
  for (i64 round = 0, pause = 0; round < options_.clusters; ++round) {
    if (round == pause) {
      source.queue().synchronize();
      source.poll()();
      if (round > 0 && has_underflowed()) return {};
      pause += pacer.next_batch();
    }
    greedy_seeding->round(round == 0 ? 1 : trials);
  }
  return has_underflowed() ? std::vector<i64>() : greedy_seeding->seeds();
}

// NumPy's weighted choice without replacement: draw all that are missing, and drop the repeats.
template <class T>
std::vector<i64> Seeder<T>::at_random(Source<T>& source) {
  std::vector<i64> seeds;
  std::unordered_set<i64> seen;
  for (i64 used = 0; std::ssize(seeds) < options_.clusters;) {
    const std::vector<double> numbers = uniforms(used, options_.clusters - std::ssize(seeds));
    used += std::ssize(numbers);
    for (const i64 row : source.draw(numbers, seeds)) {
      if (row < 0) {
        throw std::invalid_argument(concat("only ", seeds.size(), " rows have a non-zero weight, ",
                                           "but random seeding needs ", options_.clusters));
      }
      if (seen.insert(row).second) seeds.push_back(row);
    }
    source.poll()();
  }
  return seeds;
}

template <class T>
std::vector<double> Seeder<T>::uniforms(i64 first, i64 count) {
  if (const i64 held = std::ssize(numbers_); held < first + count) {
    numbers_.resize(first + count);
    const std::span<double> fresh = std::span(numbers_).subspan(held);
    if (options_.random) {
      options_.random(fresh);
    } else {
      for (double& number : fresh) number = next_uniform(generator_);
    }
  }
  return {numbers_.begin() + first, numbers_.begin() + first + count};
}

template class Seeder<float>;
template class Seeder<double>;

}  // namespace smalt::kmeans
