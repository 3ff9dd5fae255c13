#include "smalt/kmeans.hpp"

#include <cmath>
#include <cstring>
#include <limits>

#include "kmeans/lloyd.hpp"
#include "kmeans/seeder.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

using kmeans::Dataset;

constexpr i64 kMostRows = std::numeric_limits<i32>::max();
constexpr i64 kMostColumns = 1 << 30;
constexpr i64 kMostClusters = 1 << 30;

void require_within(const char* name, i64 value, i64 lowest, i64 highest) {
  if (value >= lowest && value <= highest) return;
  throw std::invalid_argument(
      concat(name, " is ", value, "; it must be from ", lowest, " to ", highest));
}

void require_shape(const Matrix& matrix, const char* what, i64 rows, i64 columns) {
  if (matrix.rows == rows && matrix.columns == columns) return;
  throw std::invalid_argument(concat(what, " is ", matrix.rows, " x ", matrix.columns,
                                     "; it must be ", rows, " x ", columns));
}

void require_real(const Matrix& matrix, const char* what, DType widest) {
  if (matrix.dtype <= widest) return;
  throw TypeError(concat(what, " has dtype ", matrix.dtype, "; convert it to ", widest));
}

void require_output(const ArrayRef& array, const char* what, i64 rows, i64 columns, DType dtype) {
  require_shape(array.matrix, what, rows, columns);
  if (array.matrix.dtype == dtype) return;
  throw TypeError(concat(what, " has dtype ", array.matrix.dtype, "; it must be ", dtype));
}

void require_enough_rows(const ArrayRef& rows, i64 clusters) {
  if (rows.matrix.rows >= clusters) return;
  throw std::invalid_argument(
      concat("n_samples=", rows.matrix.rows, " should be >= n_clusters=", clusters, "."));
}

template <class T>
T largest_of(const std::vector<T>& centres) {
  T largest = 0;
  for (const T value : centres) {
    if (!is_finite(value)) {
      throw std::invalid_argument(
          concat("the centres contain ", value, "; they must be finite in ", dtype_of<T>));
    }
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

template <class T>
std::vector<T> to_vector(const Matrix& host) {
  std::vector<T> values(host.rows * host.columns);
  for (i64 row = 0; row < host.rows; ++row) {
    for (i64 column = 0; column < host.columns; ++column) {
      values[row * host.columns + column] = kmeans::element<T>(host, row, column);
    }
  }
  return values;
}

// Orders another array's queue with the work's, for a scope.
class Visit {
 public:
  Visit(const KMeans::OptionalArray& array, const Queue& queue) {
    if (array && array->queue && array->queue->device() == queue.device()) {
      visit_.emplace(*array->queue, queue);
    }
  }

 private:
  std::optional<QueueVisit> visit_;
};

// Checks the arrays, then calls work(queue, T{}) with the work's type.
template <class Work>
auto dispatch(Device device, const ArrayRef& rows, const KMeans::OptionalArray& weights,
              bool float64, const Work& work) {
  require_real(rows.matrix, "X", DType::float64);
  require_within("the number of rows", rows.matrix.rows, 1, kMostRows);
  require_within("the number of columns", rows.matrix.columns, 1, kMostColumns);
  float64 = float64 || rows.matrix.dtype == DType::float64;
  if (weights) {
    require_shape(weights->matrix, "sample_weight", rows.matrix.rows, 1);
    require_real(weights->matrix, "sample_weight", float64 ? DType::float64 : DType::float32);
  }
  if (float64 && !device.info().has_float64) {
    throw TypeError(concat(device.name(), " has no float64; use float32, or another device"));
  }
  const Queue queue = rows.queue && rows.queue->device() == device ? *rows.queue : device.queue();
  const Visit visit(weights, queue);
  try {
    return float64 ? work(queue, double{}) : work(queue, float{});
  } catch (...) {
    queue.synchronize();  // The caller may free the arrays as soon as we leave.
    throw;
  }
}

void deliver(const Queue& queue, const Buffer<i32>& labels, const ArrayRef& to) {
  if (to.matrix.data == nullptr || (to.matrix.rows > 1 && to.matrix.row_stride != 1)) {
    throw std::invalid_argument("the labels must go to consecutive addresses");
  }
  if (!to.queue) return queue.download(to.matrix.data, labels.data(), labels.bytes());
  const Visit visit(to, queue);
  queue.copy(StagedArray::output(queue, to, "labels").matrix().data, labels.data(), labels.bytes());
  queue.synchronize();
}

template <class T>
Buffer<T> given_centres(const Dataset<T>& dataset, const KMeansOptions& options) {
  const std::vector<double> given = options.initial_centres();
  if (std::ssize(given) != options.clusters * dataset.columns()) {
    throw std::invalid_argument(concat("the initial centres have ", given.size(), " values, not ",
                                       options.clusters, " x ", dataset.columns()));
  }
  const std::vector<T> centres(given.begin(), given.end());
  largest_of(centres);
  return {dataset.queue(), centres};
}

template <class T>
kmeans::Solution<T> best_of_starts(const Dataset<T>& dataset, const KMeansOptions& options) {
  kmeans::Seeder<T> seeder(dataset, options);
  kmeans::Lloyd<T> lloyd(dataset, options);
  kmeans::Solution<T> best;
  for (i64 start = 0; start < options.starts; ++start) {
    Buffer<T> centres =
        options.initial_centres ? given_centres(dataset, options) : dataset.gather(seeder.next());
    if (options.log) options.log("Initialization complete");
    kmeans::Solution<T> found = lloyd.run(std::move(centres));
    if (start == 0 || (found.scaled_inertia < best.scaled_inertia &&
                       !kmeans::is_same_clustering(dataset.queue(), found.labels, best.labels,
                                                   dataset.job().clusters))) {
      best = std::move(found);
    }
  }
  return best;
}

// Rows with the labels of given centres.
template <class T>
struct Labelled {
  Buffer<T> centres;
  kmeans::Labelling<T> labelling;

  Labelled(const Dataset<T>& dataset, const std::vector<T>& host_centres)
      : centres(dataset.queue(), host_centres), labelling(dataset) {
    labelling.reset();
    labelling.assign(labelling.pass(centres.view()));
  }
};

template <class T>
void write_distances(const Dataset<T>& dataset, const std::vector<T>& centres, const Matrix& out) {
  const kmeans::Job<T>& job = dataset.job();
  kmeans::Points<T> points{{}, job.clusters, dataset.columns()};
  std::vector<T> packed(i64{round_up(points.count, kmeans::kQuad)} * points.columns);
  for (i64 at = 0; at < std::ssize(centres); ++at) {
    packed[points.offset(at / points.columns, at % points.columns)] = centres[at] * job.data.scale;
  }
  const Buffer<T> on_device(dataset.queue(), packed);
  points.values = on_device.view();
  const kmeans::Substitute kernel = dataset.substitute(kmeans::Step::transform);
  kmeans::in_slices(job, i64{1} << 30, [&](i64 first, i64 count) {
    kmeans::Data<T> part = job.data;
    part.rows = part.rows.row_range(first, count);
    dataset.launch(kmeans::Transform<T>{part, points, out.row_range(first, count)},
                   ceil_div(count, 64), count * std::ssize(centres), kernel);
  });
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

// Calls work(dataset, centres).
template <class Work>
auto KMeans::with_centres(const ArrayRef& rows, const OptionalArray& weights,
                          const Work& work) const {
  const Matrix fitted = centres();
  require_shape(rows.matrix, "X", rows.matrix.rows, fitted.columns);
  return dispatch(device_, rows, weights, fitted.dtype == DType::float64,
                  [&]<class T>(const Queue& queue, T /*type*/) {
                    const std::vector<T> values = to_vector<T>(fitted);
                    return work(Dataset<T>(queue, rows, weights, static_cast<int>(fitted.rows),
                                           largest_of(values), options_.poll),
                                values);
                  });
}

KMeansFit KMeans::fit(const ArrayRef& rows, const OptionalArray& weights,
                      const OptionalArray& labels) {
  require_enough_rows(rows, options_.clusters);
  if (labels) require_output(*labels, "labels", rows.matrix.rows, 1, DType::int32);
  return dispatch(device_, rows, weights, false, [&]<class T>(const Queue& queue, T /*type*/) {
    const auto clusters = static_cast<int>(options_.clusters);
    const Dataset<T> dataset(queue, rows, weights, clusters, 0, options_.poll);
    kmeans::Solution<T> best = best_of_starts(dataset, options_);
    best.fit.distinct_labels = kmeans::count_distinct(queue, best.labels, clusters);
    if (labels) deliver(queue, best.labels, *labels);
    keep(best.centres.to_host(), dataset.columns());
    return best.fit;
  });
}

std::vector<i64> KMeans::seed(const ArrayRef& rows, const OptionalArray& weights) {
  require_enough_rows(rows, options_.clusters);
  return dispatch(device_, rows, weights, false, [&]<class T>(const Queue& queue, T /*type*/) {
    const Dataset<T> dataset(queue, rows, weights, static_cast<int>(options_.clusters), 0,
                             options_.poll);
    std::vector<i64> seeds = kmeans::Seeder<T>(dataset, options_).next();
    keep(dataset.gather(seeds).to_host(), dataset.columns());
    return seeds;
  });
}

void KMeans::predict(const ArrayRef& rows, const ArrayRef& labels) const {
  require_output(labels, "labels", rows.matrix.rows, 1, DType::int32);
  with_centres(rows, {}, [&](const auto& dataset, const auto& centres) {
    deliver(dataset.queue(), Labelled(dataset, centres).labelling.take_labels(), labels);
  });
}

void KMeans::transform(const ArrayRef& rows, const ArrayRef& distances) const {
  with_centres(rows, {}, [&]<class T>(const Dataset<T>& dataset, const std::vector<T>& centres) {
    require_output(distances, "distances", dataset.rows(), shape_.rows, dtype_of<T>);
    const Visit visit(distances, dataset.queue());
    const StagedArray out = StagedArray::output(dataset.queue(), distances, "distances");
    write_distances(dataset, centres, out.matrix());
    out.finish();
    dataset.queue().synchronize();
  });
}

double KMeans::score(const ArrayRef& rows, const OptionalArray& weights) const {
  return with_centres(rows, weights, [](const auto& dataset, const auto& centres) {
    const Labelled labelled(dataset, centres);
    const auto& labelling = labelled.labelling;
    return -labelling.unscaled(labelling.scaled_inertia(labelling.pass(labelled.centres.view())));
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
  if (centres.dtype == DType::float64) return keep(to_vector<double>(centres), centres.columns);
  keep(to_vector<float>(centres), centres.columns);
}

}  // namespace smalt
