#include "kmeans/resident/sampler.hpp"

#include "kmeans/split/budget.hpp"

namespace smalt::kmeans {
namespace {

template <class T>
Buffer<Wide<T>> widened(const Queue& queue, std::span<const double> numbers) {
  std::vector<Wide<T>> split(numbers.size());
  std::ranges::transform(numbers, split.begin(), [](double number) {
    const auto high = static_cast<T>(number);
    return Wide<T>{high, static_cast<T>(number - high)};
  });
  return {queue, split};
}

}  // namespace

template <class T, class Arithmetic>
Sampler<T, Arithmetic>::Sampler(const Dataset<T>& dataset, i64 trials)
    : dataset_(dataset),
      try_seeds_(kIsBounded ? dataset.substitute(Step::try_seeds) : Substitute{}),
      draw_seeds_(kIsBounded ? dataset.substitute(Step::draw_seeds) : Substitute{}),
      masses_(dataset.queue(), trials * dataset.spans().count()) {
  using Measure = MeasureTrials<T>;
  if (const auto* tuned = dataset.queue().device().template tuned<TunedSeeding>()) {
    if (!kIsBounded) {
      try_seeds_ = tuned->try_unbounded(dtype_of<T>, dataset.columns());
    } else if (dataset.columns() >= Measure::kFewestColumns && trials < Measure::kMostPoints) {
      measure_trials_ = tuned->measure_trials(dtype_of<T>, dataset.columns(), trials + 1);
    }
  }
  const i64 most_scratch = dataset.device().scratchpad_bytes;
  if (measure_trials_.scratch_bytes > most_scratch) measure_trials_ = {};
  if (!kIsBounded && (!try_seeds_.kernel || try_seeds_.scratch_bytes > most_scratch))
    try_seeds_ = {nullptr, StagedTile<T>::kScratchBytes};
}

template <class T, class Arithmetic>
RowDistribution<T, Arithmetic> Sampler<T, Arithmetic>::distribution() const {
  return {dataset_.data(Arithmetic{}), dataset_.spans(), masses_.view(), closest_.view(),
          held_.view()};
}

template <class T, class Arithmetic>
const Buffer<typename Arithmetic::Square>& Sampler<T, Arithmetic>::closest() {
  if (closest_.size() == 0) closest_ = Buffer<Square>(dataset_.queue(), dataset_.rows());
  return closest_;
}

template <class T, class Arithmetic>
void Sampler<T, Arithmetic>::weigh(std::span<const i64> held) {
  if (!held.empty()) held_ = Buffer<u8>::zeros(dataset_.queue(), dataset_.rows());
  for (const i64 row : held) dataset_.queue().fill(held_.data() + row, 1, 1);
  dataset_.launch(WeighSpans<T, Arithmetic>{distribution()}, dataset_.spans().count(),
                  dataset_.rows());
}

template <class T, class Arithmetic>
void Sampler<T, Arithmetic>::try_seeds(const Points<T>& points, bool is_first,
                                       View<const u8> marks) {
  closest();
  const i64 rows = dataset_.rows();
  const i64 spans = dataset_.spans().count();
  const i64 work = rows * dataset_.columns();
  if constexpr (kIsBounded) {
    const i64 stored = measure_trials_.kernel || stores_distances_ ? points.count * rows : 0;
    if (measured_.size() != stored) {
      measured_ = {};  // Frees it first.
      measured_ = Buffer<T>(dataset_.queue(), stored);
    }
    if (!measure_trials_.kernel) {
      return dataset_.launch(
          TrySeeds<T>{distribution(), points, is_first, {}, measured_.view(), marks}, spans, work,
          try_seeds_);
    }
    dataset_.launch(MeasureTrials<T>{distribution().data, points, measured_.view(), {}, marks},
                    ceil_div(rows, MeasureTrials<T>::kRowsPerTask), work, measure_trials_);
    dataset_.launch(TryMeasured<T>{distribution(), measured_.view(), is_first}, spans, 4 * stored);
  } else {
    dataset_.launch(TrySeedsUnbounded<T>{distribution(), points, is_first}, spans, work,
                    try_seeds_);
  }
}

template <class T, class Arithmetic>
std::vector<i64> Sampler<T, Arithmetic>::draw(std::span<const double> uniforms) const {
  const Buffer<Wide<T>> numbers = widened<T>(dataset_.queue(), uniforms);
  const Buffer<i64> drawn(dataset_.queue(), numbers.size());
  draw({}, {}, numbers.view(), drawn.view(), {});
  return drawn.to_host();
}

template <class T, class Arithmetic>
void Sampler<T, Arithmetic>::draw(View<const i64> tried, View<i64> kept,
                                  View<const Wide<T>> uniforms, View<i64> drawn,
                                  const Points<T>& points) const {
  const i64 draws = std::max<i64>(uniforms.size(), 1);
  dataset_.launch(DrawSeeds<T, Arithmetic>{distribution(), tried, kept, uniforms, drawn, points,
                                           measured_.view()},
                  draws, draws * dataset_.spans().length * (dataset_.columns() + 8), draw_seeds_);
}

template <class T, class Arithmetic>
std::vector<Total> Sampler<T, Arithmetic>::totals(i64 trials) const {
  const i64 spans = dataset_.spans().count();
  std::vector<typename Arithmetic::Mass> masses(trials * spans);
  dataset_.queue().download(masses.data(), masses_.data(),
                            std::ssize(std::as_bytes(std::span(masses))));
  std::vector<Total> totals(trials);
  for (i64 at = 0; at < std::ssize(masses); ++at) totals[at / spans] += to_total(masses[at]);
  return totals;
}

template <class T, class Arithmetic>
DeviceGreedySeeding<T, Arithmetic>::DeviceGreedySeeding(const Dataset<T>& dataset,
                                                        std::span<const double> uniforms,
                                                        i64 trials)
    : dataset_(dataset),
      columns_(dataset.columns()),
      sampler_(dataset, trials),
      uniforms_(widened<T>(dataset.queue(), uniforms)),
      candidates_(dataset.queue(), 2 * trials),
      seeds_(dataset.queue(), dataset.job().clusters),
      coordinates_(Buffer<T>::zeros(dataset.queue(), round_up(trials + 1, kQuad) * columns_)) {
  if (dataset.rows() <= kMostShortRows && trials < MeasureTrials<T>::kMostPoints)
    sampler_.store_distances();
  sampler_.weigh({});
}

template <class T, class Arithmetic>
void DeviceGreedySeeding<T, Arithmetic>::round(i64 count) {
  const View<i64> drawn = candidates_.view().slice(rounds_ % 2 * candidates_.size() / 2, count);
  const Points<T> points{coordinates_.view(), static_cast<int>(count) + 1, columns_};
  sampler_.draw(tried_, last_seed(), uniforms_.view().slice(used_, count), drawn, points);
  sampler_.try_seeds(points, rounds_ == 0, mark(points));
  tried_ = drawn;
  used_ += count;
  ++rounds_;
}

template <class T, class Arithmetic>
View<const u8> DeviceGreedySeeding<T, Arithmetic>::mark(const Points<T>& points) {
  if constexpr (is_same<Arithmetic, Bounded<T>>) {
    // A trial is the nearest to about one row in as many as there are seeds.
    constexpr i64 kFirstRound = 16;
    constexpr i64 kFewestClusters = 40;
    constexpr int kMostWastedRounds = 8;
    const Device device = dataset_.queue().device();
    const auto* tuned = device.tuned<TunedSeeding>();
    // The filter's bound does not allow for distances that underflow.
    if (rounds_ == kFirstRound && seeds_.size() >= kFewestClusters && tuned != nullptr &&
        !dataset_.units().is_wide) {
      marker_ = tuned->trial_marker(dataset_.job(), spare_memory(device) / 2);
      if (marker_) marks_ = Buffer<u8>(dataset_.queue(), dataset_.rows());
    }
    if (!marker_) return {};
    const i64 marked = marker_->mark(points, sampler_.closest().view(), marks_.view());
    if (4 * marked > 3 * marks_.size() && ++wasted_rounds_ == kMostWastedRounds) marker_.reset();
    return marks_.view();
  }
  return {};
}

template <class T, class Arithmetic>
std::vector<i64> DeviceGreedySeeding<T, Arithmetic>::seeds() {
  sampler_.draw(tried_, last_seed(), {}, {}, {});
  return seeds_.to_host();
}

template class Sampler<float, Bounded<float>>;
template class Sampler<float, Unbounded<float>>;
template class Sampler<double, Bounded<double>>;
template class Sampler<double, Unbounded<double>>;
template class DeviceGreedySeeding<float, Bounded<float>>;
template class DeviceGreedySeeding<float, Unbounded<float>>;
template class DeviceGreedySeeding<double, Bounded<double>>;
template class DeviceGreedySeeding<double, Unbounded<double>>;

}  // namespace smalt::kmeans
