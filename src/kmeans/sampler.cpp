#include "kmeans/sampler.hpp"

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

template <class T>
Sampler<T>::Sampler(const Dataset<T>& dataset, i64 trials)
    : dataset_(dataset),
      try_seeds_(dataset.substitute(Step::try_seeds)),
      draw_seeds_(dataset.substitute(Step::draw_seeds)),
      masses_(dataset.queue(), trials * dataset.spans().count()) {}

template <class T>
Urn<T> Sampler<T>::urn() const {
  return {dataset_.job().data, dataset_.spans(), masses_.view(), closest_.view(), held_.view()};
}

template <class T>
const Buffer<T>& Sampler<T>::closest() {
  if (closest_.size() == 0) closest_ = Buffer<T>(dataset_.queue(), dataset_.rows());
  return closest_;
}

template <class T>
void Sampler<T>::weigh(std::span<const i64> held) {
  if (!held.empty()) held_ = Buffer<u8>::zeros(dataset_.queue(), dataset_.rows());
  for (const i64 row : held) dataset_.queue().fill(held_.data() + row, 1, 1);
  dataset_.launch(WeighSpans<T>{urn()}, dataset_.spans().count(), dataset_.rows());
}

template <class T>
void Sampler<T>::try_seeds(const Points<T>& points, bool is_first) {
  closest();
  dataset_.launch(TrySeeds<T>{urn(), points, is_first}, dataset_.spans().count(),
                  dataset_.rows() * dataset_.columns(), try_seeds_);
}

template <class T>
std::vector<i64> Sampler<T>::draw(std::span<const double> uniforms) const {
  const Buffer<Wide<T>> numbers = widened<T>(dataset_.queue(), uniforms);
  const Buffer<i64> drawn(dataset_.queue(), numbers.size());
  draw({}, {}, numbers.view(), drawn.view(), {});
  return drawn.to_host();
}

template <class T>
void Sampler<T>::draw(View<const i64> tried, View<i64> kept, View<const Wide<T>> uniforms,
                      View<i64> drawn, const Points<T>& points) const {
  const i64 draws = std::max<i64>(uniforms.size(), 1);
  dataset_.launch(DrawSeeds<T>{urn(), tried, kept, uniforms, drawn, points}, draws,
                  draws * dataset_.spans().length * (dataset_.columns() + 8), draw_seeds_);
}

template <class T>
std::vector<double> Sampler<T>::totals() const {
  const std::vector<Wide<T>> masses = masses_.to_host();
  const auto spans = static_cast<std::size_t>(dataset_.spans().count());
  std::vector<double> totals(masses.size() / spans);
  for (std::size_t at = 0; at < masses.size(); ++at) totals[at / spans] += to_double(masses[at]);
  return totals;
}

template <class T>
DeviceContest<T>::DeviceContest(const Dataset<T>& dataset, std::span<const double> uniforms,
                                i64 trials)
    : columns_(dataset.columns()),
      sampler_(dataset, trials),
      uniforms_(widened<T>(dataset.queue(), uniforms)),
      candidates_(dataset.queue(), 2 * trials),
      seeds_(dataset.queue(), dataset.job().clusters),
      coordinates_(Buffer<T>::zeros(dataset.queue(), round_up(trials + 1, kQuad) * columns_)) {
  sampler_.weigh({});
}

template <class T>
void DeviceContest<T>::round(i64 count) {
  const View<i64> drawn = candidates_.view().slice(rounds_ % 2 * candidates_.size() / 2, count);
  const Points<T> points{coordinates_.view(), static_cast<int>(count) + 1, columns_};
  sampler_.draw(tried_, last_seed(), uniforms_.view().slice(used_, count), drawn, points);
  sampler_.try_seeds(points, rounds_ == 0);
  tried_ = drawn;
  used_ += count;
  ++rounds_;
}

template <class T>
std::vector<i64> DeviceContest<T>::seeds() {
  sampler_.draw(tried_, last_seed(), {}, {}, {});
  return seeds_.to_host();
}

template class Sampler<float>;
template class Sampler<double>;
template class DeviceContest<float>;
template class DeviceContest<double>;

}  // namespace smalt::kmeans
