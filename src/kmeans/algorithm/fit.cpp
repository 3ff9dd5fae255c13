#include "kmeans/algorithm/fit.hpp"

#include "kmeans/algorithm/given_centres.hpp"
#include "kmeans/algorithm/lloyd.hpp"
#include "kmeans/batch/joint.hpp"
#include "kmeans/checks.hpp"
#include "smalt/settings.hpp"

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
void Fit<T>::advance() {
  seeder_.advance();
  given_.clear();
}

template <class T>
void Fit<T>::run_jointly(Source<T>& source) {
  const auto* dataset = dynamic_cast<const Dataset<T>*>(&source);
  // A budget has been planned for one start at a time.
  if (dataset == nullptr || options_.log || !settings().kmeans_memory.get().empty()) return;
  const Queue& queue = source.queue();
  const Data<T>& data = dataset->job().data;
  KMeansProblems problem{.rows = {{data.rows, queue}}, .initial_centres = ArrayStack{}};
  if (data.weighted()) problem.weights = {{data.weights, queue}};
  const std::optional<JointFits<T>> joint = JointFits<T>::plan(queue, problem, options_);
  if (!joint) return;

  const i64 points = options_.starts * options_.clusters;
  for (; std::ssize(chosen_) < points * data.columns(); advance()) {
    const std::vector<T> centres = initial_centres(source).to_host();
    chosen_.insert(chosen_.end(), centres.begin(), centres.end());
  }
  problem.initial_centres = {ArrayRef::host(chosen_.data(), points, data.columns())};
  const Buffer<T> centres(queue, options_.clusters * data.columns());
  const Buffer<i32> labels(queue, data.rows.rows);
  const JointResult found = joint->run(problem, centres.view(), labels.view())[0];
  if (found.iterations == 0) return;
  best_ = {{.iterations = found.iterations}, centres.to_host()};
  start_ = options_.starts;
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
  if (start_ == 0 && options_.starts > 1) run_jointly(source);
  const std::unique_ptr<Labelling<T>> labelling = source.labelling();
  if (start_ > 0) {  // The best labels went with the batch, or with the last source.
    const Buffer<T> values(source.queue(), best_.centres);
    const Centres<T> centres{values.view(), source.problem().clusters, source.problem().columns};
    labelling->reset();
    labelling->assign(centres, {});
    least_inertia_ = labelling->inertia(centres);
    labelling->keep();
  }
  Lloyd<T> lloyd(source, survey_.sums_format(), tolerance, *labelling, options_);
  const i64 size = options_.clusters * source.problem().columns;
  for (; start_ < options_.starts; ++start_) {
    if (!options_.initial_centres) labelling->release();
    const bool is_chosen = start_ < std::ssize(chosen_) / size;
    Buffer<T> centres =
        is_chosen ? Buffer<T>(source.queue(), std::span(chosen_).subspan(start_ * size, size))
                  : initial_centres(source);
    if (options_.log) options_.log("Initialization complete");
    const Solution<T> found = lloyd.run(std::move(centres));
    if (start_ == 0 || (found.inertia < least_inertia_ && !labelling->refines_kept())) {
      best_ = {{.iterations = found.iterations}, found.centres.to_host()};
      least_inertia_ = found.inertia;
      labelling->keep();
    }
    if (!is_chosen) advance();
  }
  best_.result.inertia = static_cast<double>(least_inertia_);
  best_.result.shift_threshold = static_cast<double>(tolerance);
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
