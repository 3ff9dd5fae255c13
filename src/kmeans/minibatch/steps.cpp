#include "kmeans/minibatch/steps.hpp"

#include <iomanip>

#include "smalt/backend/pacer.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {
namespace {

template <class T>
StepRules<T> rules_for(const MiniBatchOptions& options, i64 rows, Total scaled_tolerance) {
  const i64 batch_rows = std::min(options.batch_rows, rows);
  const double smoothing = std::min(2.0 * batch_rows / static_cast<double>(rows + 1), 1.0);
  const auto high = static_cast<T>(smoothing);
  return {batch_rows,
          options.patience.value_or(std::numeric_limits<i64>::max()),
          {high, static_cast<T>(smoothing - high)},
          scaled_tolerance > 0 ? static_cast<T>(scaled_tolerance) : -1,
          static_cast<T>(options.reassignment_ratio)};
}

}  // namespace

template <class T>
MiniBatchSteps<T>::MiniBatchSteps(const Source<T>& source, const Input& input,
                                  const Units<T>& units, Total tolerance,
                                  const MiniBatchOptions& options, RunningMeans<T>& means,
                                  RandomState& random)
    : source_(source),
      options_(options),
      means_(means),
      random_(random),
      shift_scale_(scale_for<T>(std::sqrt(tolerance), 0)),
      rules_(rules_for<T>(options, source.problem().rows, tolerance * shift_scale_ * shift_scale_)),
      most_steps_(std::min<i64>(options.max_epochs, std::numeric_limits<i32>::max()) *
                  source.problem().rows / rules_.batch_rows),
      sample_(source.queue(), input, rules_.batch_rows, !options.draws_by_weight),
      batch_(source.queue(), source.queue(), sample_.input(), source.problem().clusters,
             source.poll()),
      labelling_(batch_),
      record_(Buffer<StepRecord<T>>::zeros(source.queue(), 1)) {
  Units<T> batch_units = units;
  if (options.draws_by_weight) batch_units.weight_scale = 1;
  batch_.use(batch_units);
  labelling_.reset();
}

template <class T>
StepRecord<T> MiniBatchSteps<T>::run(const BatchSampler<T>& sampler) {
  constexpr i64 kLongestRun = 16;
  Pacer pacer(source_.device(), options_.log ? 1 : kLongestRun);
  StepRecord<T> record{};
  i64 last_reassignment = 0;
  i64 interval = 1;
  while (record.verdict == Verdict::go_on && record.steps < most_steps_) {
    const i64 first = record.steps;
    if (options_.progress) options_.progress(first, most_steps_);
    // Steps after a halt are wasted, so a run ends where the last interval predicts the next one.
    // Once that has passed, runs grow again.
    const i64 since = first - last_reassignment;
    const i64 expected = since < interval ? interval - since : since;
    enqueue(sampler, std::min({pacer.next_batch(), expected, most_steps_ - first}));
    record = record_.to_host()[0];
    const bool is_open = record.verdict == Verdict::reassign;
    random_ = rewinds_[record.steps - first - (is_open ? 0 : 1)];
    if (is_open) {
      reassign(record.steps - first);
      record = record_.to_host()[0];
      interval = record.steps - std::exchange(last_reassignment, record.steps);
    }
    if (options_.log) log(record);
    source_.poll()();
  }
  if (options_.progress) options_.progress(record.steps, record.steps);
  return record;
}

template <class T>
void MiniBatchSteps<T>::enqueue(const BatchSampler<T>& sampler, i64 steps) {
  // Few enough that the device soon has work, and enough to repay an upload.
  constexpr i64 kDrawsPerUpload = 4096;
  const i64 rows = rules_.batch_rows;
  const View<i32> labels = labelling_.labels().view();
  const Spans uploads{steps, ceil_div(kDrawsPerUpload, rows)};
  rewinds_.clear();
  drawn_.resize(steps * rows);
  for (i64 upload = 0; upload < uploads.count(); ++upload) {
    const std::span<i32> indices =
        std::span(drawn_).subspan(uploads.first(upload) * rows, uploads.size(upload) * rows);
    for (i64 first = 0; first < std::ssize(indices); first += rows) {
      sampler.draw(random_, indices.subspan(first, rows));
      rewinds_.push_back(random_);
    }
    const Buffer<i32> on_device(source_.queue(), indices);
    for (i64 first = 0; first < std::ssize(indices); first += rows) {
      sample_.gather(indices.subspan(first, rows), on_device.view().slice(first, rows), labels);
      labelling_.reload();
      labelling_.assign(means_.view(), {});
      means_.absorb(batch_, labels, labelling_.progress().view(), shift_scale_);
      conclude(false);
    }
  }
}

template <class T>
void MiniBatchSteps<T>::reassign(i64 step_in_run) {
  const Queue& queue = source_.queue();
  std::vector<T> weights = means_.weights.to_host();
  const Buffer<Relocation> moves(queue,
                                 draw_reassignments(options_, rules_.batch_rows, weights, random_));
  if (moves.size() > 0) {
    const auto batch = drawn_.begin() + step_in_run * rules_.batch_rows;
    sample_.gather({batch, batch + rules_.batch_rows});  // Later steps have overwritten it.
    queue.upload(means_.weights.data(), weights.data(), means_.weights.bytes());
    queue.launch(ReassignCentres<T>{batch_.job().data.rows, moves.view(), means_.centres.view(),
                                    means_.tallies.view(), shift_scale_},
                 shape_for_tasks(source_.device(), moves.size(), moves.size() * batch_.columns()));
  }
  conclude(true);
}

template <class T>
void MiniBatchSteps<T>::conclude(bool reassigned) const {
  source_.queue().launch(
      ConcludeStep<T>{means_.tallies.view(), means_.weights.view(), record_.view(),
                      labelling_.progress().view(), rules_, reassigned},
      {});
}

// In scikit-learn's words, which scripts and its own tests look for.
template <class T>
void MiniBatchSteps<T>::log(const StepRecord<T>& record) const {
  const auto mean = [&](Scaled<T> inertia) {
    return concat(std::setprecision(std::numeric_limits<T>::max_digits10),
                  to_total(inertia) / rules_.batch_rows);
  };
  const std::string step = concat("step ", record.steps, "/", most_steps_);
  options_.log(concat("Minibatch ", step, ": mean batch inertia: ", mean(record.inertia),
                      record.steps > 1 ? ", ewa inertia: " + mean(record.average) : ""));
  if (record.verdict == Verdict::small_shift) {
    options_.log("Converged (small centers change) at " + step);
  } else if (record.verdict == Verdict::no_improvement) {
    options_.log("Converged (lack of improvement in inertia) at " + step);
  }
}

template class MiniBatchSteps<float>;
template class MiniBatchSteps<double>;

}  // namespace smalt::kmeans
