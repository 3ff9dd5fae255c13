#include "smalt/kmeans.hpp"

#include "kmeans/algorithm/fit.hpp"
#include "kmeans/checks.hpp"
#include "kmeans/split/budget.hpp"
#include "kmeans/split/part.hpp"
#include "kmeans/split/split.hpp"

namespace smalt {
namespace {

using namespace kmeans;

template <class T>
std::vector<T> to_vector(const Matrix& host) {
  std::vector<T> values(host.rows * host.columns);
  for (i64 row = 0; row < host.rows; ++row) {
    for (i64 column = 0; column < host.columns; ++column) {
      values[row * host.columns + column] = element<T>(host, row, column);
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

// One call's rows, whole or in chunks.
template <class T>
class Call {
 public:
  // `result` is the array that the call fills, if the device makes it in one piece.
  Call(Queue queue, Input input, i64 clusters, const KMeansOptions& options,
       const KMeans::OptionalArray& result = {})
      : queue_(std::move(queue)),
        input_(std::move(input)),
        clusters_(static_cast<int>(clusters)),
        poll_(options.poll),
        plan_(queue_.device(), input_,
              {dtype_of<T>, clusters,
               local_trials({.clusters = clusters, .local_trials = options.local_trials}),
               staged_bytes(result)}) {}

  const Queue& queue() const { return queue_; }

  // Returns work(source). If memory runs out, that is called again with the rows in smaller chunks.
  auto with_source(const auto& work) {
    return plan_.retrying([&] { return work(source()); }, [&] { let_go(); });
  }

  // For a fit, which sums the rows, or for seeding alone. Plans anew for what the values need.
  Survey<T> survey(bool sums) {
    Survey<T> survey = with_source([](Source<T>& source) { return Survey<T>(source); });
    if (plan_.provide_for(sums ? survey.sums_format().depth : 0, survey.units().is_wide != 0))
      let_go();
    return survey;
  }

  // For results that depend on one row each. Calls work(dataset, rows of `out`).
  void for_each_chunk(const ArrayRef& out, const auto& work) {
    const i64 rows = input_.rows.matrix.rows;
    const auto from = [&](i64 first) {
      const i64 count = std::min(plan_.chunks().length, rows - first);
      Dataset<T> dataset(queue_, queue_, input_.slice(first, count), clusters_, poll_);
      work(dataset, ArrayRef{out.matrix.row_range(first, count), out.queue});
      dataset.poll()();
      return count;
    };
    for (i64 done = 0; done < rows;)
      done += plan_.retrying([&] { return from(done); }, [&] { let_go(); });
  }

 private:
  i64 staged_bytes(const KMeans::OptionalArray& result) const {
    if (!result || result->queue || queue_.device().info().uses_host_memory) return 0;
    return result->matrix.columns * size_of(result->matrix.dtype);
  }

  Source<T>& source() {
    if (source_) return *source_;
    if (plan_.chunks().count() == 1) {
      source_ = std::make_unique<Dataset<T>>(queue_, queue_, input_, clusters_, poll_);
    } else {
      source_ = std::make_unique<SplitDataset<T>>(
          queue_, problem_of(input_, clusters_),
          std::make_unique<Chunks<T>>(queue_, input_, plan_.chunks(), 0, poll_), poll_);
    }
    return *source_;
  }

  void let_go() {
    queue_.synchronize();
    source_.reset();
  }

  Queue queue_;
  Input input_;
  int clusters_;
  std::function<void()> poll_;
  ChunkPlan plan_;
  std::unique_ptr<Source<T>> source_;
};

// Checks the input, then calls work(queue, T{}) with the work's type.
template <class Work>
auto dispatch(Device device, const Input& input, const KMeans::OptionalArray& result, bool float64,
              const Work& work) {
  const DType type = require_input(device, input, float64);
  const TrimOnExit trim(device);
  const Queue queue = input.rows.queue.value_or(device.queue());
  const Visit weights_visit(input.weights, queue);
  const Visit result_visit(result, queue);
  try {
    return type == DType::float64 ? work(queue, double{}) : work(queue, float{});
  } catch (...) {
    queue.synchronize();  // The caller may free the arrays as soon as we leave.
    throw;
  }
}

// Rows with the labels of given centres.
template <class T>
struct Labelled {
  Buffer<T> values;
  Centres<T> centres;
  std::unique_ptr<Labelling<T>> labelling;

  Labelled(Source<T>& source, const std::vector<T>& host_centres)
      : values(source.queue(), host_centres),
        centres{values.view(), source.problem().clusters, source.problem().columns},
        labelling(source.labelling()) {
    labelling->reset();
    labelling->assign(centres, {});
  }
};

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
  return dispatch(device_, {rows, weights}, result, fitted.dtype == DType::float64,
                  [&]<class T>(const Queue& queue, T /*type*/) {
                    Call<T> call(queue, {rows, weights}, fitted.rows, options_, result);
                    return work(call, to_vector<T>(fitted));
                  });
}

KMeansFit KMeans::fit(const ArrayRef& rows, const OptionalArray& weights,
                      const OptionalArray& labels) {
  require_enough_rows(rows.matrix.rows, options_.clusters);
  if (labels) require_labels(*labels, rows.matrix.rows, device_);
  return dispatch(
      device_, {rows, weights}, labels, false, [&]<class T>(const Queue& queue, T /*type*/) {
        Call<T> call(queue, {rows, weights}, options_.clusters, options_);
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
  return dispatch(device_, {rows, weights}, {}, false,
                  [&]<class T>(const Queue& queue, T /*type*/) {
                    Call<T> call(queue, {rows, weights}, options_.clusters, options_);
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
  if (centres.dtype == DType::float64) return keep(to_vector<double>(centres), centres.columns);
  keep(to_vector<float>(centres), centres.columns);
}

}  // namespace smalt
