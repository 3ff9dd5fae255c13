#include "kmeans/seeder.hpp"

#include <cmath>
#include <unordered_set>

#include "kmeans/pacer.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {

template <class T>
std::vector<i64> Seeder<T>::next() {
  if (dataset_.has_negative_weight()) {
    throw std::invalid_argument(
        "sample_weight has negative values, but seeding needs probabilities that are non-negative; "
        "give the initial centres instead");
  }
  return options_.seeding == KMeansOptions::Seeding::random ? at_random() : greedy();
}

template <class T>
std::vector<i64> Seeder<T>::greedy() {
  constexpr i64 kLongestBatch = 64;
  const Queue& queue = dataset_.queue();
  const Job<T>& job = dataset_.job();
  const i64 trials = options_.local_trials > 0 ? options_.local_trials
                                               : 2 + static_cast<i64>(std::log(job.clusters));
  const Spans spans = dataset_.spans();
  const Buffer<Wide<T>> numbers = uniforms(1 + (job.clusters - 1) * trials);
  const Buffer<Wide<T>> masses(queue, trials * spans.count());
  const Buffer<T> closest(queue, dataset_.rows());
  const Buffer<i64> candidates(queue, 2 * trials);
  const Buffer<i64> seeds(queue, job.clusters);
  const auto coordinates =
      Buffer<T>::zeros(queue, round_up(trials + 1, kQuad) * dataset_.columns());
  const Urn<T> urn{job.data, spans, masses.view(), closest.view(), {}};
  const Substitute try_seeds = dataset_.substitute(Step::try_seeds);

  weigh(urn);
  Pacer pacer(job.device(), kLongestBatch);
  View<i64> tried;
  i64 used = 0;
  for (i64 step = 0, pause = 0; step < job.clusters; ++step) {
    if (step == pause) {
      queue.synchronize();
      job.poll();
      pause += pacer.next_batch();
    }
    const i64 count = step == 0 ? 1 : trials;
    const View<i64> drawn = candidates.view().slice(step % 2 * trials, count);
    const Points<T> points{coordinates.view(), static_cast<int>(count) + 1, dataset_.columns()};
    draw({urn, tried, seeds.view().slice(std::max<i64>(step - 1, 0), 1),
          numbers.view().slice(used, count), drawn, points});
    dataset_.launch(TrySeeds<T>{urn, points, step == 0}, spans.count(),
                    dataset_.rows() * dataset_.columns(), try_seeds);
    tried = drawn;
    used += count;
  }
  draw({urn, tried, seeds.view().slice(job.clusters - 1, 1), {}, {}, {}});
  return seeds.to_host();
}

// NumPy's weighted choice without replacement: draw all that are missing, and drop the repeats.
template <class T>
std::vector<i64> Seeder<T>::at_random() {
  const Queue& queue = dataset_.queue();
  const Buffer<Wide<T>> masses(queue, dataset_.spans().count());
  const auto held = Buffer<u8>::zeros(queue, dataset_.rows());
  const Urn<T> urn{dataset_.job().data, dataset_.spans(), masses.view(), {}, held.view()};
  std::vector<i64> seeds;
  std::unordered_set<i64> seen;
  for (std::size_t marked = 0; std::ssize(seeds) < options_.clusters;) {
    for (; marked < seeds.size(); ++marked) queue.fill(held.data() + seeds[marked], 1, 1);
    const Buffer<Wide<T>> numbers = uniforms(options_.clusters - std::ssize(seeds));
    const Buffer<i64> drawn(queue, numbers.size());
    weigh(urn);
    draw({urn, {}, {}, numbers.view(), drawn.view(), {}});
    for (const i64 row : drawn.to_host()) {
      if (row < 0) {
        throw std::invalid_argument(concat("only ", seeds.size(), " rows have a non-zero weight, ",
                                           "but random seeding needs ", options_.clusters));
      }
      if (seen.insert(row).second) seeds.push_back(row);
    }
    dataset_.job().poll();
  }
  return seeds;
}

template <class T>
Buffer<Wide<T>> Seeder<T>::uniforms(i64 count) {
  std::vector<double> numbers(count);
  if (options_.random) {
    options_.random(numbers);
  } else {
    for (double& number : numbers) {
      const u64 upper = generator_() >> 5;
      number = static_cast<double>(upper << 26 | generator_() >> 6) * 0x1p-53;
    }
  }
  std::vector<Wide<T>> split(count);
  std::ranges::transform(numbers, split.begin(), [](double number) {
    const auto high = static_cast<T>(number);
    return Wide<T>{high, static_cast<T>(number - high)};
  });
  return {dataset_.queue(), split};
}

template <class T>
void Seeder<T>::weigh(const Urn<T>& urn) const {
  dataset_.launch(WeighSpans<T>{urn}, urn.spans.count(), dataset_.rows());
}

template <class T>
void Seeder<T>::draw(const DrawSeeds<T>& kernel) const {
  const i64 draws = std::max<i64>(kernel.uniforms.size(), 1);
  dataset_.launch(kernel, draws, draws * kernel.urn.spans.length * (dataset_.columns() + 8),
                  draw_seeds_);
}

template class Seeder<float>;
template class Seeder<double>;

}  // namespace smalt::kmeans
