#include "smalt/kmeans.hpp"

#include "kmeans/algorithm/fit.hpp"
#include "kmeans/call.hpp"

namespace smalt {
namespace {

using namespace kmeans;

// With few centres a survey would take as long as the labels, so it waits for a reason if it can.
template <class T>
Labelled<T> label_checked(Dataset<T>& dataset, const std::vector<T>& centres) {
  if (dataset.watch_for_nonfinite()) {
    Survey<T>::glance(dataset, largest_of(centres));
    Labelled<T> labelled(dataset, centres);
    if (!dataset.saw_nonfinite()) return labelled;
  }
  const Survey<T> survey(dataset, largest_of(centres));
  return {dataset, centres};
}

template <class T>
void write_distances(Dataset<T>& dataset, const std::vector<T>& centres, const ArrayRef& to) {
  const bool is_in_range = Survey<T>(dataset, largest_of(centres)).bulk_scale_suits(centres);
  const StagedArray out = StagedArray::output(dataset.queue(), to, "distances");
  const Job<T>& job = dataset.job();
  const Data<T> data = dataset.data(Unbounded<T>{});
  const Buffer<T> packed = pack_points<T>(dataset, centres, data.scale);
  const Buffer<T> plain = is_in_range ? Buffer<T>() : Buffer<T>(job.queue, centres);
  const Points<T> points{packed.view(), job.clusters, dataset.columns()};
  const Substitute kernel = dataset.substitute(Step::transform);
  row_slicer(job, i64{1} << 30).run(job.queue, job.poll, dataset.rows(), [&](i64 first, i64 count) {
    Data<T> part = data;
    part.rows = part.rows.row_range(first, count);
    const Matrix distances = out.matrix().row_range(first, count);
    dataset.launch(Transform<T>{part, points, distances}, ceil_div(count, 64),
                   count * std::ssize(centres), kernel);
    if (is_in_range) return;
    job.queue.launch(
        MendDistances<T>{part, {plain.view(), job.clusters, dataset.columns()}, distances},
        shape_for_items(job.device(), count * job.clusters, dataset.columns()));
  });
  if (const auto& unit = dataset.unit_rows()) unit->mend_distances(job.queue, out.matrix());
  out.finish();
}

}  // namespace

KMeans::KMeans(KMeansOptions options, Device device)
    : options_(std::move(options)), device_(device) {
  constexpr i64 kUnlimited = std::numeric_limits<i64>::max();
  require_within("clusters", options_.clusters, 1, kMostClusters);
  require_within("local_trials", options_.local_trials, 0, kMostClusters);
  require_within("starts", options_.starts, 1, kUnlimited);
  require_within("max_iterations", options_.max_iterations, 1, kUnlimited);
  if (!(options_.tolerance >= 0)) {
    throw std::invalid_argument(concat("tolerance is ", options_.tolerance, "; give 0 or more"));
  }
}

template <class T>
void KMeans::keep(const std::vector<T>& centres, i64 columns) {
  const auto bytes = std::as_bytes(std::span(centres));
  storage_ = {bytes.begin(), bytes.end()};
  shape_ = Matrix::row_major<T>(nullptr, std::ssize(centres) / columns, columns);
}

// Calls work(call, centres).
template <class Work>
auto KMeans::with_centres(const ArrayRef& rows, const OptionalArray& weights,
                          const OptionalArray& result, const Work& work) const {
  const Matrix fitted = centres();
  require_shape(rows.matrix, "X", rows.matrix.rows, fitted.columns);
  const Input input{rows, weights, options_.metric,
                    options_.float64 || fitted.dtype == DType::float64};
  return dispatch(device_, input, result, [&]<class T>(const Queue& queue, T /*type*/) {
    Call<T> call(queue, input, fitted.rows, options_, result);
    return work(call, to_vector<T>(fitted));
  });
}

KMeansFit KMeans::fit(const ArrayRef& rows, const OptionalArray& weights,
                      const OptionalArray& labels) {
  require_enough_rows(rows.matrix.rows, options_.clusters);
  if (labels) require_labels(*labels, rows.matrix.rows, device_);
  const Input input{rows, weights, options_.metric, options_.float64};
  return dispatch(device_, input, labels, [&]<class T>(const Queue& queue, T /*type*/) {
    Call<T> call(queue, input, options_.clusters, options_);
    const Survey<T> survey = call.survey(true);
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
    const Survey<T> survey = call.survey(false);
    Fit<T> fit(survey, options_);
    const auto [seeds, centres] =
        call.with_source([&](Source<T>& source) { return fit.seed(source); });
    keep(centres, rows.matrix.columns);
    return seeds;
  });
}

void KMeans::predict(const ArrayRef& rows, const ArrayRef& labels) const {
  require_size(rows.matrix.rows, rows.matrix.columns);
  require_labels(labels, rows.matrix.rows, device_);
  with_centres(rows, {}, labels, [&]<class T>(Call<T>& call, const std::vector<T>& centres) {
    call.for_each_chunk(labels, [&](Dataset<T>& dataset, const ArrayRef& to) {
      const Labelled<T> labelled = label_checked(dataset, centres);
      labelled.labelling->keep();
      labelled.labelling->deliver_kept(to);
    });
  });
}

void KMeans::transform(const ArrayRef& rows, const ArrayRef& distances) const {
  with_centres(rows, {}, distances, [&]<class T>(Call<T>& call, const std::vector<T>& centres) {
    require_output(distances, "distances", rows.matrix.rows, shape_.rows, dtype_of<T>);
    call.for_each_chunk(distances, [&](Dataset<T>& dataset, const ArrayRef& to) {
      write_distances(dataset, centres, to);
    });
    call.queue().synchronize();
  });
}

double KMeans::score(const ArrayRef& rows, const OptionalArray& weights) const {
  return with_centres(
      rows, weights, {}, [&]<class T>(Call<T>& call, const std::vector<T>& centres) {
        return call.with_source([&](Source<T>& source) {
          const Survey<T> survey(source, largest_of(centres));
          const Labelled<T> labelled(source, centres);
          return -static_cast<double>(labelled.labelling->inertia(labelled.centres));
        });
      });
}

Matrix KMeans::centres() const {
  if (storage_.empty()) throw std::runtime_error("KMeans has no centres; call fit or set_centres");
  Matrix centres = shape_;
  centres.data = const_cast<std::byte*>(storage_.data());
  return centres;
}

void KMeans::set_centres(const Matrix& centres) {
  require_real(centres, "the centres' matrix", DType::float64);
  require_within("the number of centres", centres.rows, 1, kMostClusters);
  require_within("the number of columns", centres.columns, 1, kMostColumns);
  const auto adopt = [&]<class T>(std::vector<T> values) {
    if (options_.metric == Metric::cosine) scale_centres<T>(values, centres.columns);
    keep(values, centres.columns);
  };
  centres.dtype == DType::float64 ? adopt(to_vector<double>(centres))
                                  : adopt(to_vector<float>(centres));
}

void kmeans::require_feasible(i64 rows, i64 columns, i64 clusters) {
  require_size(rows, columns);
  require_enough_rows(rows, clusters);
  require_within("n_clusters", clusters, 1, kMostClusters);
}

}  // namespace smalt
