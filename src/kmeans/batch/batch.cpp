#include <numeric>

#include "kmeans/batch/joint.hpp"
#include "kmeans/batch/separate.hpp"
#include "kmeans/checks.hpp"
#include "kmeans/split/budget.hpp"
#include "smalt/kmeans_batch.hpp"

namespace smalt {
namespace {

using namespace kmeans;

void require_stride(const ArrayStack& stack, const char* what) {
  if (stack.stride >= 0) return;
  throw std::invalid_argument(
      concat(what, " has a stride of ", stack.stride, " between problems; pass a plain copy"));
}

// Returns the type of the work.
DType require_problems(const KMeansProblems& problems, const KMeansOptions& options,
                       Device device) {
  const KMeans checks_the_options(options, device);
  if (options.initial_centres || options.random || options.log || options.mean ||
      options.progress) {
    throw std::invalid_argument("of the options' callbacks a batch takes only poll; use KMeans");
  }
  if (options.given_centres)
    throw std::invalid_argument("a batch takes its initial centres in KMeansProblems");
  require_within("the number of problems", problems.count, 0, kMostRows);
  Input input{problems.rows.first, {}, options.metric, options.float64};
  if (problems.weights) input.weights = problems.weights->first;
  if (problems.count == 0) return input.work();
  const Matrix& rows = input.rows.matrix;
  blaming(problems, 0, [&] {  // All have one shape.
    require_enough_rows(rows.rows, options.clusters);
    require_input(device, input, false);
    require_stride(problems.rows, "X");
    if (problems.weights) require_stride(*problems.weights, "sample_weight");
    if (!problems.initial_centres) return;
    const ArrayRef& centres = problems.initial_centres->first;
    require_shape(centres.matrix, "init", options.clusters, rows.columns);
    require_real(centres.matrix, "init", input.work());
    require_usable(centres, "init", device);
    require_stride(*problems.initial_centres, "init");
  });
  constexpr i64 kMostResults = i64{1} << 56;
  require_within("the number of problems", problems.count, 0,
                 kMostResults / std::max(rows.rows, options.clusters * rows.columns));
  return input.work();
}

// Returns the problems that it has left to fits of their own.
template <class T>
std::vector<i64> fit_slice(const Queue& queue, const JointFits<T>& joint,
                           const KMeansProblems& problems, i64 first, i64 count,
                           Clusterings& results) {
  const auto staged = [&]<class Value>(View<Value> all) {
    const Matrix whole = Matrix::row_major(all.data(), problems.count, all.size() / problems.count);
    return StagedArray::output(queue, {whole.row_range(first, count), problems.rows.first.queue},
                               "a result");
  };
  const StagedArray centres = staged(results.centres.view().as<T>());
  const StagedArray labels = staged(results.labels.view());
  const std::vector<JointResult> found = joint.run(
      problems.slice(first, count), centres.matrix().values<T>(), labels.matrix().values<i32>());
  centres.finish();
  labels.finish();
  std::vector<i64> left;
  for (i64 index = 0; index < count; ++index) {
    if (found[index].iterations == 0) left.push_back(first + index);
    results.inertia[first + index] = found[index].inertia;
    results.iterations[first + index] = found[index].iterations;
  }
  return left;
}

template <class T>
void fit_problems(const Queue& queue, const KMeansProblems& problems, const KMeansOptions& options,
                  Clusterings& results) {
  const std::optional<JointFits<T>> joint = JointFits<T>::plan(queue, problems, options);
  i64 done = 0;
  for (i64 length = joint ? joint->slice_length() : 0;
       joint && length > 0 && done < problems.count;) {
    length = std::min(length, problems.count - done);
    std::vector<i64> left;
    try {
      left = fit_slice(queue, *joint, problems, done, length, results);
    } catch (const OutOfMemory&) {
      length /= 2;  // In the end an ordinary fit can stream the rows.
      continue;
    }
    fit_separately(queue, problems, options, left, results);
    done += length;
  }
  std::vector<i64> rest(problems.count - done);
  std::iota(rest.begin(), rest.end(), done);
  fit_separately(queue, problems, options, rest, results);
}

}  // namespace

Clusterings fit_kmeans(const KMeansProblems& problems, const KMeansOptions& options,
                       Device device) {
  const DType work = require_problems(problems, options, device);
  if (problems.count == 0) return {work};
  KMeansOptions own = options;
  if (problems.initial_centres) own.starts = 1;

  const TrimOnExit trim(device);
  const ArrayRef& rows = problems.rows.first;
  const Queue queue = rows.queue.value_or(device.queue());
  const auto queue_of = [&](const std::optional<ArrayStack>& stack) {
    return stack ? stack->first.queue.value_or(queue) : queue;
  };
  const QueueVisit weights_visit(queue_of(problems.weights), queue);
  const QueueVisit centres_visit(queue_of(problems.initial_centres), queue);
  const Queue home = rows.queue ? queue : Device("cpu").queue();
  Clusterings results{
      work, Buffer<u8>(home, problems.count * own.clusters * rows.matrix.columns * size_of(work)),
      Buffer<i32>(home, problems.count * rows.matrix.rows), std::vector<double>(problems.count),
      std::vector<i64>(problems.count)};
  try {
    work == DType::float64 ? fit_problems<double>(queue, problems, own, results)
                           : fit_problems<float>(queue, problems, own, results);
  } catch (...) {
    queue.synchronize();  // The caller may free the arrays as soon as we leave.
    throw;
  }
  return results;
}

}  // namespace smalt
