#include "smalt/kmeans.hpp"

#include "kmeans/algorithm/fit.hpp"
#include "kmeans/call.hpp"

namespace smalt {
namespace {

using namespace kmeans;

// Lets a caller's `poll` end the work, as the thread's own interrupts do otherwise.
template <class Work>
auto polling(const std::function<void()>& poll, const Work& work) {
  if (!poll) return work();
  std::function<void()> own = poll;
  const InterruptScope scope([](void* held) { (*static_cast<decltype(own)*>(held))(); }, &own);
  return work();
}

}  // namespace

KMeans::KMeans(KMeansOptions options, Device device)
    : options_(std::move(options)), device_(device) {
  constexpr i64 kUnlimited = std::numeric_limits<i64>::max();
  require_within("clusters", options_.clusters, 1, kMostClusters);
  require_within("local_trials", options_.local_trials, 0, kMostClusters);
  require_within("starts", options_.starts, 1, kUnlimited);
  require_within("max_iterations", options_.max_iterations, 1, kUnlimited);
  require_not_negative("tolerance", options_.tolerance);
}

template <class T>
void KMeans::keep(const std::vector<T>& centres, i64 columns) {
  const auto host = ArrayRef::host(centres.data(), std::ssize(centres) / columns, columns);
  codebook_ = Codebook(host, options_.metric);
}

const Codebook& KMeans::codebook() const {
  if (!codebook_) throw std::runtime_error("KMeans has no centres; call fit or set_centres");
  return *codebook_;
}

KMeansFit KMeans::fit(const ArrayRef& rows, const OptionalArray& weights,
                      const OptionalArray& labels) {
  require_enough_rows(rows.matrix.rows, options_.clusters);
  if (labels) require_labels(*labels, rows.matrix.rows, device_);
  const Input input{rows, weights, options_.metric, options_.float64};
  return dispatch(device_, input, labels, [&]<class T>(const Queue& queue, T /*type*/) {
    Call<T> call(queue, input, options_.clusters, options_);
    const Survey<T> survey = call.survey(options_, true);
    Fit<T> fit(survey, options_);
    const auto [result, centres] =
        call.with_source([&](Source<T>& source) { return fit.run(source, labels); });
    keep(centres, rows.matrix.columns);
    return result;
  });
}

std::vector<i64> KMeans::seed(const ArrayRef& rows, const OptionalArray& weights) {
  require_enough_rows(rows.matrix.rows, options_.clusters);
  const Input input{rows, weights, options_.metric, options_.float64};
  return dispatch(device_, input, {}, [&]<class T>(const Queue& queue, T /*type*/) {
    Call<T> call(queue, input, options_.clusters, options_);
    const Survey<T> survey = call.survey(options_, false);
    Fit<T> fit(survey, options_);
    const auto [seeds, centres] =
        call.with_source([&](Source<T>& source) { return fit.seed(source); });
    keep(centres, rows.matrix.columns);
    return seeds;
  });
}

void KMeans::predict(const ArrayRef& rows, const ArrayRef& labels) const {
  polling(options_.poll, [&] { codebook().predict(rows, labels, device_); });
}

void KMeans::transform(const ArrayRef& rows, const ArrayRef& distances) const {
  polling(options_.poll, [&] { codebook().transform(rows, distances, device_); });
}

double KMeans::score(const ArrayRef& rows, const OptionalArray& weights) const {
  return polling(options_.poll, [&] { return codebook().score(rows, weights, device_); });
}

Matrix KMeans::centres() const { return codebook().centres(); }

void KMeans::set_centres(const Matrix& centres) {
  require_real(centres, "the centres' matrix", DType::float64);
  require_within("the number of centres", centres.rows, 1, kMostClusters);
  require_within("the number of columns", centres.columns, 1, kMostColumns);
  const auto adopt = [&]<class T>(std::vector<T> values) {
    if (options_.metric == Metric::cosine) scale_centres<T>(values, centres.columns);
    keep(values, centres.columns);
  };
  centres.dtype == DType::float64 || options_.float64 ? adopt(to_vector<double>(centres))
                                                      : adopt(to_vector<float>(centres));
}

void kmeans::require_feasible(i64 rows, i64 columns, i64 clusters) {
  require_size(rows, columns);
  require_enough_rows(rows, clusters);
  require_within("n_clusters", clusters, 1, kMostClusters);
}

}  // namespace smalt
