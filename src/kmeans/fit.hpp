// A whole fit, on any source.
#pragma once

#include "kmeans/source.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

template <class Result, class T>
struct WithCentres {
  Result result;
  std::vector<T> centres;
};

// The best of the starts. The labels must have consecutive addresses.
template <class T>
WithCentres<KMeansFit, T> fit(Source<T>& source, const KMeansOptions& options,
                              const std::optional<ArrayRef>& labels);

template <class T>
WithCentres<std::vector<i64>, T> seed(Source<T>& source, const KMeansOptions& options);

}  // namespace smalt::kmeans
