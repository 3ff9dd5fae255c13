#include "kmeans/algorithm/fit.hpp"

#include "kmeans/algorithm/given_centres.hpp"
#include "kmeans/algorithm/lloyd.hpp"
#include "kmeans/checks.hpp"

namespace smalt::kmeans {

template <class T>
Fit<T>::Fit(const Survey<T>& survey, const KMeansOptions& options)
    : survey_(survey), options_(options), seeder_(survey, options) {
  if (options.metric == Metric::cosine && !survey.has_weight()) {
    throw std::invalid_argument(
        "every row of X is all zeros or has zero weight; the cosine metric needs one that is "
        "neither");
  }
  survey.require_weight();
}

template <class T>
Buffer<T> Fit<T>::initial_centres(Source<T>& source) {
  const Problem& problem = source.problem();
  if (options_.given_centres) {
    return {source.queue(), checked_centres<T>(*options_.given_centres, problem, options_.metric)};
  }
  if (!options_.initial_centres) return source.gather(seeder_.choose(source));
  if (given_.empty())
    given_ = checked_centres<T>(options_.initial_centres(), problem, options_.metric);
  return {source.queue(), given_};
}

template <class T>
WithCentres<KMeansFit, T> Fit<T>::run(Source<T>& source, const std::optional<ArrayRef>& labels) {
  source.use(survey_.units());
  if (!tolerance_) {
    const bool is_needed = options_.tolerance > 0 || options_.mean;
    const Moments moments = is_needed ? survey_.moments(source) : Moments{};
    if (options_.mean) options_.mean(moments.mean);
    tolerance_ = options_.tolerance * moments.mean_variance;
  }
  const Total tolerance = *tolerance_;
  const std::unique_ptr<Labelling<T>> labelling = source.labelling();
  if (start_ > 0) {  // The best labels went with the last source.
    const Buffer<T> centres(source.queue(), best_.centres);
    labelling->reset();
    labelling->assign({centres.view(), source.problem().clusters, source.problem().columns}, {});
    labelling->keep();
  }
  Lloyd<T> lloyd(source, survey_.sums_format(), tolerance, *labelling, options_);
  for (; start_ < options_.starts; ++start_) {
    if (!options_.initial_centres) labelling->release();
    Buffer<T> centres = initial_centres(source);
    if (options_.log) options_.log("Initialization complete");
    const Solution<T> found = lloyd.run(std::move(centres));
    if (start_ == 0 || (found.inertia < least_inertia_ && !labelling->refines_kept())) {
      best_ = {
          {static_cast<double>(found.inertia), found.iterations, 0, static_cast<double>(tolerance)},
          found.centres.to_host()};
      least_inertia_ = found.inertia;
      labelling->keep();
    }
    seeder_.advance();
    given_.clear();
  }
  best_.result.distinct_labels = labelling->distinct_kept();
  if (labels) labelling->deliver_kept(*labels);
  return std::move(best_);
}

template <class T>
WithCentres<std::vector<i64>, T> Fit<T>::seed(Source<T>& source) {
  source.use(survey_.units());
  const std::vector<i64> seeds = seeder_.choose(source);
  return {seeds, source.gather(seeds).to_host()};
}

template class Fit<float>;
template class Fit<double>;

}  // namespace smalt::kmeans
