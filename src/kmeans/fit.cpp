#include "kmeans/fit.hpp"

#include "kmeans/checks.hpp"
#include "kmeans/lloyd.hpp"
#include "kmeans/seeder.hpp"

namespace smalt::kmeans {
namespace {

template <class T>
Buffer<T> given_centres(const Source<T>& source, const KMeansOptions& options) {
  const std::vector<double> given = options.initial_centres();
  if (std::ssize(given) != options.clusters * source.problem().columns) {
    throw std::invalid_argument(concat("the initial centres have ", given.size(), " values, not ",
                                       options.clusters, " x ", source.problem().columns));
  }
  const std::vector<T> centres(given.begin(), given.end());
  largest_of(centres);
  return {source.queue(), centres};
}

}  // namespace

template <class T>
WithCentres<KMeansFit, T> fit(Source<T>& source, const KMeansOptions& options,
                              const std::optional<ArrayRef>& labels) {
  const Survey<T> survey(source);
  const std::unique_ptr<Labelling<T>> labelling = source.labelling();
  Seeder<T> seeder(source, survey, options);
  Lloyd<T> lloyd(source, survey, *labelling, options);
  Solution<T> best;
  for (i64 start = 0; start < options.starts; ++start) {
    Buffer<T> centres =
        options.initial_centres ? given_centres(source, options) : source.gather(seeder.next());
    if (options.log) options.log("Initialization complete");
    Solution<T> found = lloyd.run(std::move(centres));
    if (start == 0 || (found.scaled_inertia < best.scaled_inertia && !labelling->refines_kept())) {
      best = std::move(found);
      labelling->keep();
    }
  }
  best.fit.distinct_labels = labelling->distinct_kept();
  if (labels) labelling->deliver_kept(*labels);
  return {best.fit, best.centres.to_host()};
}

template <class T>
WithCentres<std::vector<i64>, T> seed(Source<T>& source, const KMeansOptions& options) {
  const Survey<T> survey(source);
  const std::vector<i64> seeds = Seeder<T>(source, survey, options).next();
  return {seeds, source.gather(seeds).to_host()};
}

template WithCentres<KMeansFit, float> fit(Source<float>&, const KMeansOptions&,
                                           const std::optional<ArrayRef>&);
template WithCentres<KMeansFit, double> fit(Source<double>&, const KMeansOptions&,
                                            const std::optional<ArrayRef>&);
template WithCentres<std::vector<i64>, float> seed(Source<float>&, const KMeansOptions&);
template WithCentres<std::vector<i64>, double> seed(Source<double>&, const KMeansOptions&);

}  // namespace smalt::kmeans
