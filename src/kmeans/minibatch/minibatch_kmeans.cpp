#include "smalt/minibatch_kmeans.hpp"

#include <iomanip>

#include "kmeans/call.hpp"
#include "kmeans/minibatch/steps.hpp"

namespace smalt {
namespace {

using namespace kmeans;

template <class To, class From>
std::vector<To> converted(const std::vector<From>& values) {
  return {values.begin(), values.end()};
}

std::vector<i64> consecutive_rows(i64 first, i64 count) {
  std::vector<i64> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

template <class T>
Input on_device(const Dataset<T>& dataset) {
  const Data<T>& data = dataset.job().data;
  Input input{{data.rows, dataset.queue()}};
  if (data.weighted()) input.weights = ArrayRef{data.weights, dataset.queue()};
  return input;
}

// One call, which makes a new state. After a failed allocation a new one starts from the beginning.
template <class T>
class MiniBatchCall {
 public:
  MiniBatchCall(Call<T>& call, Source<T>& source, const Input& input,
                const MiniBatchOptions& options, const MiniBatchState& before)
      : call_(call),
        source_(source),
        queue_(source.queue()),
        input_(call.resident() ? on_device(*call.resident()) : input),
        rows_(source.problem().rows),
        options_(options),
        before_(before),
        state_{{}, before.weights, before.rows_since_reassignment, before.random} {}

  MiniBatchFit fit(const KMeans::OptionalArray& labels) {
    const Survey<T> survey(source_);
    survey.require_weight();
    const Total tolerance =
        options_.tolerance > 0 ? options_.tolerance * survey.moments(source_).mean_variance : 0;
    const BatchSampler<T> sampler(rows_, options_.draws_by_weight ? weights() : std::vector<T>(),
                                  options_.draws_by_weight);
    RunningMeans<T> means(queue_, best_seeding(), std::vector<T>(options_.clusters));
    const StepRecord<T> record = MiniBatchSteps<T>(source_, input_, survey.units(), tolerance,
                                                   options_, means, state_.random)
                                     .run(sampler);
    state_.centres = means.centres.to_host();
    state_.weights = converted<double>(means.weights.to_host());
    state_.rows_since_reassignment = record.rows_since_reassignment;
    if (labels) {
      const std::unique_ptr<Labelling<T>> labelling = source_.labelling();
      labelling->reset();
      return {label(*labelling, means.view(), *labels), record.steps};
    }
    const Total mean = to_total(record.average) / std::min(options_.batch_rows, rows_);
    return {static_cast<double>(mean * sampler.population()), record.steps};
  }

  MiniBatchFit partial_fit(const KMeans::OptionalArray& labels) {
    std::vector<T> centres;
    const auto* earlier = std::get_if<std::vector<T>>(&before_.centres);
    if (earlier == nullptr) {
      centres = std::visit([](const auto& other) { return converted<T>(other); }, before_.centres);
      earlier = &centres;
    }
    // The frame serves only two searches, so a small batch does not repay a large sample for it.
    const Survey<T> survey(source_, largest_of(*earlier),
                           std::clamp<i64>(rows_ / 64, 5, kSampleRows));
    if (earlier->empty()) {
      centres = seeding();
      earlier = &centres;
      state_.weights.assign(options_.clusters, 0);
      state_.rows_since_reassignment = 0;
    }
    // scikit-learn counts the usual size of a batch, whatever this one's is.
    const bool is_due = is_reassignment_due(
        state_.rows_since_reassignment, std::min(options_.batch_rows, kMostRows), options_.clusters,
        std::ranges::count(state_.weights, 0) > 0);
    RunningMeans<T> means(queue_, *earlier, converted<T>(state_.weights));
    const std::unique_ptr<Labelling<T>> labelling = source_.labelling();
    absorb_all(*labelling, survey.units(), means);

    centres = means.centres.to_host();
    std::vector<T> weights = means.weights.to_host();
    if (is_due && reassign(centres, weights)) {
      queue_.upload(means.centres.data(), centres.data(), means.centres.bytes());
    }
    state_.centres = std::move(centres);
    state_.weights = converted<double>(weights);
    return {labels ? label(*labelling, means.view(), *labels) : 0, 1};
  }

  MiniBatchState take_state() { return std::move(state_); }

 private:
  std::vector<T> weights() const {
    std::vector<T> all;
    const Spans reads{input_.weights ? rows_ : 0, 1 << 16};
    for (i64 read = 0; read < reads.count(); ++read) {
      const std::vector<T> some =
          read_weights<T>(queue_, input_, consecutive_rows(reads.first(read), reads.size(read)));
      all.insert(all.end(), some.begin(), some.end());
    }
    return all;
  }

  i64 seeding_rows() const {
    const i64 wanted = options_.seeding_rows > 0 ? options_.seeding_rows
                                                 : 3 * std::min(options_.batch_rows, rows_);
    return std::min(wanted < options_.clusters ? 3 * options_.clusters : wanted, rows_);
  }

  RowCopy<T> sample_of(const std::vector<i64>& rows) const {
    RowCopy<T> sample(queue_, input_, std::ssize(rows), true);
    sample.gather(rows);
    return sample;
  }

  std::vector<T> seeding() {
    const std::vector<i64> rows = seeding_rows() < rows_
                                      ? draw_evenly(state_.random, rows_, seeding_rows())
                                      : consecutive_rows(0, rows_);
    if (options_.given_centres)
      return checked_centres<T>(*options_.given_centres, source_.problem());
    if (options_.initial_centres) {
      return checked_centres<T>(options_.initial_centres(rows, state_.random), source_.problem());
    }
    const auto random = [&](std::span<double> numbers) {
      for (double& number : numbers) number = state_.random.uniform();
    };
    KMeans seeder({.clusters = options_.clusters,
                   .seeding = options_.seeding,
                   .random = random,
                   .poll = options_.poll},
                  queue_.device());
    const RowCopy<T> sample = sample_of(rows);
    seeder.seed(sample.input().rows, sample.input().weights);
    return to_vector<T>(seeder.centres());
  }

  // Judged on a sample of its own.
  std::vector<T> best_seeding() {
    const std::vector<i64> rows = draw_evenly(state_.random, rows_, seeding_rows());
    if (options_.starts == 1 && !options_.log) return seeding();
    const RowCopy<T> sample = sample_of(rows);
    KMeans judge({.poll = options_.poll}, queue_.device());
    std::vector<T> best;
    double least = 0;
    for (i64 start = 1; start <= options_.starts; ++start) {
      const std::string which = concat(start, "/", options_.starts);
      if (options_.log) options_.log("Init " + which);
      std::vector<T> centres = seeding();
      judge.set_centres(
          Matrix::row_major(centres.data(), options_.clusters, source_.problem().columns));
      const double inertia = -judge.score(sample.input().rows, sample.input().weights);
      if (options_.log) {
        const auto digits = std::setprecision(std::numeric_limits<T>::max_digits10);
        options_.log(concat(digits, "Inertia for init ", which, ": ", inertia));
      }
      if (start > 1 && !(inertia < least)) continue;
      least = inertia;
      best = std::move(centres);
    }
    return best;
  }

  // All the rows get their labels before any centre moves.
  void absorb_all(Labelling<T>& labelling, const Units<T>& units, RunningMeans<T>& means) {
    labelling.reset();
    labelling.assign(means.view(), {});
    const View<const i32> progress = labelling.progress().view();
    if (const Dataset<T>* whole = call_.resident()) {
      const Buffer<i32>& labels = static_cast<DeviceLabelling<T>&>(labelling).labels();
      return means.absorb(*whole, labels.view(), progress);
    }
    std::vector<i32> labels(rows_);
    labelling.keep();
    labelling.deliver_kept(ArrayRef::host(labels.data(), rows_, 1));
    labelling.reset();
    const Spans chunks = call_.chunks();
    for (i64 index = 0; index < chunks.count(); ++index) {
      const i64 first = chunks.first(index);
      const i64 count = chunks.size(index);
      Dataset<T> chunk(queue_, queue_, input_.slice(first, count), options_.clusters, {});
      chunk.use(units);
      const Buffer<i32> own(queue_, std::span(labels).subspan(first, count));
      means.absorb(chunk, own.view(), progress);
      source_.poll()();
    }
  }

  // Tells whether any centre moved.
  bool reassign(std::vector<T>& centres, std::vector<T>& weights) {
    const std::vector<Relocation> moves =
        draw_reassignments(options_, rows_, weights, state_.random);
    if (moves.empty()) return false;
    std::vector<i64> rows(moves.size());
    std::ranges::transform(moves, rows.begin(), &Relocation::row);
    const std::vector<T> values = read_rows<T>(queue_, input_, rows);
    const i64 columns = source_.problem().columns;
    for (i64 i = 0; i < std::ssize(moves); ++i) {
      std::copy_n(values.begin() + i * columns, columns, centres.begin() + moves[i].to * columns);
    }
    return true;
  }

  // Returns the inertia. Earlier labels may stand, which lets a search skip rows.
  static double label(Labelling<T>& labelling, const Centres<T>& centres, const ArrayRef& labels) {
    labelling.assign(centres, {});
    const Total inertia = labelling.inertia(centres);
    labelling.keep();
    labelling.deliver_kept(labels);
    return static_cast<double>(inertia);
  }

  Call<T>& call_;
  Source<T>& source_;
  const Queue& queue_;
  Input input_;
  i64 rows_;
  const MiniBatchOptions& options_;
  const MiniBatchState& before_;
  MiniBatchState state_;
};

// Returns work(MiniBatchCall), and only then replaces the state.
MiniBatchFit run_call(Device device, const MiniBatchOptions& options, MiniBatchState& state,
                      const Input& input, const KMeans::OptionalArray& labels, const auto& work) {
  if (labels) require_labels(*labels, input.rows.matrix.rows, device);
  return dispatch(device, input, labels, [&]<class T>(const Queue& queue, T /*type*/) {
    Call<T> call(queue, input, options.clusters, {.poll = options.poll}, 0);
    return call.with_source([&](Source<T>& source) {
      MiniBatchCall<T> attempt(call, source, input, options, state);
      const MiniBatchFit result = work(attempt);
      state = attempt.take_state();
      return result;
    });
  });
}

}  // namespace

MiniBatchKMeans::MiniBatchKMeans(MiniBatchOptions options, Device device)
    : options_(std::move(options)), device_(device) {
  constexpr i64 kUnlimited = std::numeric_limits<i64>::max();
  require_within("clusters", options_.clusters, 1, kMostClusters);
  require_within("starts", options_.starts, 1, kUnlimited);
  require_within("batch_rows", options_.batch_rows, 1, kUnlimited);
  require_within("seeding_rows", options_.seeding_rows, 0, kUnlimited);
  require_within("max_epochs", options_.max_epochs, 1, kUnlimited);
  require_within("patience", options_.patience.value_or(0), 0, kUnlimited);
  require_not_negative("tolerance", options_.tolerance);
  require_not_negative("reassignment_ratio", options_.reassignment_ratio);
}

MiniBatchFit MiniBatchKMeans::fit(const ArrayRef& rows, const OptionalArray& weights,
                                  const OptionalArray& labels) {
  require_enough_rows(rows.matrix.rows, options_.clusters);
  return run_call(device_, options_, state_, {rows, weights, Metric::euclidean, options_.float64},
                  labels, [&](auto& call) { return call.fit(labels); });
}

MiniBatchFit MiniBatchKMeans::partial_fit(const ArrayRef& rows, const OptionalArray& weights,
                                          const OptionalArray& labels) {
  const i64 clusters = options_.clusters;
  const i64 values = std::visit([](const auto& all) { return std::ssize(all); }, state_.centres);
  if (values == 0) {
    require_enough_rows(rows.matrix.rows, clusters);
  } else if (std::ssize(state_.weights) != clusters || values % clusters != 0) {
    throw std::invalid_argument(concat("the state has ", state_.weights.size(), " weights and ",
                                       values, " values of centres, which are not ", "those of ",
                                       clusters, " clusters; call fit to start anew"));
  } else {
    require_shape(rows.matrix, "X", rows.matrix.rows, values / clusters);
  }
  return run_call(device_, options_, state_, {rows, weights, Metric::euclidean, options_.float64},
                  labels, [&](auto& call) { return call.partial_fit(labels); });
}

}  // namespace smalt
