// What every call of an estimator begins with: checking its input, choosing the work's type, and
// fitting the rows into the device's memory.
#pragma once

#include "kmeans/algorithm/given_centres.hpp"
#include "kmeans/algorithm/seeder.hpp"
#include "kmeans/checks.hpp"
#include "kmeans/resident/kernels.hpp"
#include "kmeans/split/budget.hpp"
#include "kmeans/split/part.hpp"
#include "kmeans/split/split.hpp"

namespace smalt::kmeans {

inline void require_not_negative(const char* name, double value) {
  if (value >= 0) return;
  throw std::invalid_argument(concat(name, " is ", value, "; give 0 or more"));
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
  // `depth` is that of the clusters' sums, until the survey knows better.
  Call(Queue queue, Input input, i64 clusters, const KMeansOptions& options,
       int depth = Sums::kUsualDepth)
      : queue_(std::move(queue)),
        input_(std::move(input)),
        clusters_(static_cast<int>(clusters)),
        poll_(options.poll),
        plan_(queue_.device(), input_,
              {dtype_of<T>, clusters,
               local_trials({.clusters = clusters, .local_trials = options.local_trials}), 0,
               depth}) {}

  const Queue& queue() const { return queue_; }

  const Spans& chunks() const { return plan_.chunks(); }
  // The source, if it has all the rows on the device.
  Dataset<T>* resident() {
    return chunks().count() == 1 ? &static_cast<Dataset<T>&>(source()) : nullptr;
  }

  // Returns work(source). If memory runs out, that is called again with the rows in smaller chunks.
  auto with_source(const auto& work) {
    return plan_.retrying([&] { return work(source()); }, [&] { let_go(); });
  }

  // For a fit, which sums the rows, or for seeding alone. Plans anew for what the values need.
  Survey<T> survey(const KMeansOptions& options, bool sums) {
    Survey<T> survey = with_source([&](Source<T>& source) {
      if (const Dataset<T>* whole = resident()) compile_for_fit(*whole, options, sums);
      return Survey<T>(source);
    });
    if (plan_.provide_for(sums ? survey.sums_format().depth : 0, survey.units().is_wide != 0))
      let_go();
    return survey;
  }

 private:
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
auto dispatch(Device device, const Input& input, const KMeans::OptionalArray& result,
              const Work& work) {
  const DType type = require_input(device, input, input.float64);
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

}  // namespace smalt::kmeans
