#include "kmeans/batch/separate.hpp"

#include <cstring>
#include <mutex>
#include <thread>

#include "kmeans/algorithm/seeder.hpp"
#include "kmeans/batch/packed.hpp"
#include "kmeans/split/budget.hpp"
#include "smalt/backend/threads.hpp"
#include "smalt/settings.hpp"

namespace smalt::kmeans {
namespace {

// A fit waits for its device now and then, and leaves it idle between short kernels. This many fill
// each other's gaps.
constexpr i64 kOverlappingFits = 6;

// The memory that a queue has cached goes with it, so these last as long as the process.
Queue side_queue(Device device, i64 index) {
  static std::mutex mutex;
  static auto& queues = *new std::map<std::pair<std::string, i64>, Queue>;
  const std::scoped_lock lock(mutex);
  const std::pair key(device.name(), index);
  if (!queues.contains(key)) queues.emplace(key, device.create_queue());
  return queues.at(key);
}

template <class T>
std::vector<double> read_centres(const Queue& queue, const ArrayRef& centres) {
  const Queue reader = centres.queue ? queue : Device("cpu").queue();
  const Packed<T> packed(reader, {centres}, 1);
  std::vector<T> values(packed.values().size());
  reader.download(values.data(), packed.values().data(), std::ssize(values) * i64{sizeof(T)});
  return {values.begin(), values.end()};
}

// A fit reads its rows hundreds of times. A CPU's caches hold far more of a thin strip of a wider
// matrix once that has been copied.
bool repays_packing(const DeviceInfo& device, const Matrix& rows) {
  constexpr i64 kThinBytes = 512;
  constexpr i64 kMostValues = 1 << 24;
  const bool is_thin =
      rows.row_stride != rows.columns && rows.columns * size_of(rows.dtype) < kThinBytes;
  return device.uses_host_memory && (is_thin || (rows.columns > 1 && rows.column_stride != 1)) &&
         rows.rows * rows.columns <= kMostValues && settings().kmeans_memory.get().empty();
}

template <class T>
void fit_one(const Queue& queue, const KMeansProblems& problems, i64 problem, KMeansOptions options,
             Clusterings& results) {
  const auto on_queue = [&](ArrayRef array) {
    if (array.queue) array.queue = queue;
    return array;
  };
  ArrayRef rows = on_queue(problems.rows[problem]);
  Packed<T> copy;
  if (repays_packing(queue.device().info(), rows.matrix)) {
    copy = Packed<T>(queue, {rows}, 1);
    rows.matrix = copy.stack().first;
  }
  KMeans::OptionalArray weights;
  if (problems.weights) weights = on_queue((*problems.weights)[problem]);
  if (problems.initial_centres) {
    options.initial_centres = [&, given = (*problems.initial_centres)[problem]] {
      return read_centres<T>(queue, given);
    };
  }
  const i64 count = rows.matrix.rows;
  const ArrayRef labels{Matrix::row_major(results.labels.data() + problem * count, count, 1),
                        rows.queue};
  KMeans model(std::move(options), queue.device());
  const KMeansFit fit = model.fit(rows, weights, labels);
  const i64 bytes = results.centres.bytes() / problems.count;
  u8* const centres = results.centres.data() + problem * bytes;
  if (rows.queue) {
    queue.upload(centres, model.centres().data, bytes);
  } else {
    std::memcpy(centres, model.centres().data, bytes);
  }
  results.inertia[problem] = fit.inertia;
  results.iterations[problem] = fit.iterations;
}

// How many fits to run at once.
i64 count_workers(Device device, const KMeansProblems& problems, const KMeansOptions& options,
                  DType work, i64 count) {
  i64 workers = std::min<i64>(count, backend::thread_count());
  if (device.info().throughput.runs_behind_host) workers = std::min(workers, kOverlappingFits);
  if (workers == 1) return 1;
  Input input{problems.rows.first, {}, options.metric};
  if (problems.weights) input.weights = problems.weights->first;
  const Footprint footprint(device, input, {work, options.clusters, local_trials(options)});
  const i64 bytes = footprint.bytes(input.rows.matrix.rows);
  return std::clamp<i64>(memory_budget(device) / (bytes + bytes / 8), 1, workers);
}

// Of several problems' errors, keeps that of the first. The later ones need not go on.
class FirstFailure {
 public:
  struct Abandoned : std::exception {};

  void abandon_if_before(i64 problem) const {
    if (problem_ < problem) throw Abandoned();
  }

  void note(i64 problem) {
    const std::scoped_lock lock(mutex_);
    if (problem_ < problem) return;
    problem_ = problem;
    error_ = std::current_exception();
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::atomic<i64> problem_ = std::numeric_limits<i64>::max();
  std::exception_ptr error_;
};

void fit_on_workers(const Queue& queue, const KMeansProblems& problems,
                    const KMeansOptions& options, std::span<const i64> chosen, i64 workers,
                    Clusterings& results) {
  const Device device = queue.device();
  const bool overlaps = workers > 1 && device.info().throughput.runs_behind_host;
  if (overlaps) queue.synchronize();
  const auto caller = std::this_thread::get_id();
  const auto fit = results.dtype == DType::float64 ? fit_one<double> : fit_one<float>;
  std::atomic<i64> next = 0;
  FirstFailure failure;
  backend::parallel_for(workers, [&](i64 worker) {
    const Queue own = overlaps ? side_queue(device, worker) : queue;
    for (i64 at = next++; at < std::ssize(chosen); at = next++) {
      const i64 problem = chosen[at];
      KMeansOptions polled = options;
      polled.poll = [&] {
        failure.abandon_if_before(problem);
        if (options.poll && std::this_thread::get_id() == caller) options.poll();
      };
      try {
        polled.poll();
        blaming(problems, problem, [&] { fit(own, problems, problem, polled, results); });
      } catch (const std::invalid_argument&) {
        failure.note(problem);
      } catch (const FirstFailure::Abandoned&) {
        break;
      } catch (...) {
        failure.note(-1);  // An interrupt, or the machine's fault, ends them all.
        break;
      }
    }
    own.synchronize();
  });
  failure.rethrow();
}

}  // namespace

void blaming(const KMeansProblems& problems, i64 problem, const std::function<void()>& work) {
  if (problems.count == 1) return work();
  try {
    work();
  } catch (const TypeError&) {
    throw;
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(concat("problem ", problem, ": ", error.what()));
  }
}

void fit_separately(const Queue& queue, const KMeansProblems& problems,
                    const KMeansOptions& options, std::span<const i64> chosen,
                    Clusterings& results) {
  if (chosen.empty()) return;
  const i64 count = std::ssize(chosen);
  const i64 workers = count_workers(queue.device(), problems, options, results.dtype, count);
  // On a CPU, a last round of large problems would leave most threads idle. Those problems take
  // turns instead, each with all the threads.
  constexpr double kWorthAllThreads = 0x1p26;
  const Matrix& rows = problems.rows.first.matrix;
  const i64 threads = backend::thread_count();
  const bool divides =
      !queue.device().info().throughput.runs_behind_host &&
      static_cast<double>(rows.rows * rows.columns) * static_cast<double>(options.clusters + 16) >=
          kWorthAllThreads;
  i64 in_turn = 0;
  if (divides && workers < std::min(count, threads))
    in_turn = count;  // For want of memory.
  else if (divides && 4 * (count % threads) < 3 * threads)
    in_turn = count % threads;
  if (in_turn < count)
    fit_on_workers(queue, problems, options, chosen.first(count - in_turn), workers, results);
  if (in_turn > 0) fit_on_workers(queue, problems, options, chosen.last(in_turn), 1, results);
}

}  // namespace smalt::kmeans
