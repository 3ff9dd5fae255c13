#include "kmeans/lloyd.hpp"

#include <cmath>
#include <iomanip>
#include <limits>

#include "kmeans/pacer.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {
namespace {

// Keeps the `count` greatest, greatest first.
template <class Value>
void keep_greatest(std::vector<Value>& values, i64 count) {
  count = std::min(count, std::ssize(values));
  std::ranges::partial_sort(values, values.begin() + count, std::greater{});
  values.resize(count);
}

template <class T>
int heaviest_of(const std::vector<ClusterUpdate<T>>& updates, T weight_scale) {
  const auto weight = [&](const ClusterUpdate<T>& update) {
    return std::ldexp(to_double(update.weight.value),
                      update.weight.exponent + std::ilogb(weight_scale));
  };
  const auto heaviest = std::ranges::max_element(updates, {}, weight);
  return weight(*heaviest) > 0 ? static_cast<int>(heaviest - updates.begin()) : -1;
}

}  // namespace

template <class T>
Lloyd<T>::Lloyd(const Dataset<T>& dataset, const KMeansOptions& options)
    : dataset_(dataset),
      options_(options),
      labelling_(dataset),
      tolerance_(options.tolerance * dataset.mean_variance()),
      updates_(dataset.queue(), options.clusters) {
  const auto format = dataset.sums_format();
  bottoms_ = Buffer<i32>(dataset.queue(), format.bottoms);
  depth_ = format.depth;
  words_ = Buffer<i64>(dataset.queue(), options.clusters * depth_ * bottoms_.size());
}

template <class T>
Solution<T> Lloyd<T>::run(Buffer<T> centres) {
  constexpr i64 kLongestBatch = 8;
  const Queue& queue = dataset_.queue();
  centres_[1] = Buffer<T>(queue, centres.size());
  centres_[0] = std::move(centres);
  labelling_.reset();
  queue.fill(words_.data(), 0, words_.bytes());

  const i64 limit = std::min<i64>(options_.max_iterations, std::numeric_limits<i32>::max());
  Pacer pacer(dataset_.job().device(), options_.log ? 1 : kLongestBatch);
  std::vector<i32> progress(kProgressWords);
  bool relocated = false;
  while (progress[kState] == kRunning && progress[kIterations] < limit) {
    const i64 first = progress[kIterations];
    for (const i64 iteration : Range<i64>(first, std::min(first + pacer.next_batch(), limit), 1)) {
      labelling_.assign(pass(iteration));
      update(iteration, -1);
      conclude(false);
    }
    progress = labelling_.progress().to_host();
    relocated = progress[kState] == kHasEmptyCluster;
    if (relocated) {
      relocate(progress[kIterations]);
      progress = labelling_.progress().to_host();
    }
    if (options_.log) log(first, progress[kState]);
    dataset_.job().poll();
  }

  const i64 iterations = progress[kIterations];
  // With the same labels and no relocation, the last update changed nothing.
  if (progress[kState] != kSameLabels || relocated) {
    resume();
    labelling_.assign(labelling_.pass(centres_[iterations % 2].view()));
  }
  const double inertia = labelling_.scaled_inertia(pass(iterations));
  return {std::move(centres_[iterations % 2]),
          labelling_.take_labels(),
          inertia,
          {labelling_.unscaled(inertia), iterations, 0, dataset_.unscaled(tolerance_)}};
}

template <class T>
Pass<T> Lloyd<T>::pass(i64 iteration) const {
  return labelling_.pass(centres_[iteration % 2].view(), {words_.view(), bottoms_.view(), depth_});
}

template <class T>
void Lloyd<T>::update(i64 iteration, int heaviest) const {
  LaunchShape shape =
      shape_for_tasks(dataset_.job().device(), options_.clusters, 32 * words_.size());
  shape.group_size = std::min(dataset_.columns(), shape.group_size);
  shape.groups = dataset_.job().device().kind == DeviceKind::gpu ? options_.clusters : shape.groups;
  dataset_.queue().launch(UpdateCentres<T>{pass(iteration), centres_[(iteration + 1) % 2].view(),
                                           updates_.view(), heaviest},
                          shape);
}

template <class T>
void Lloyd<T>::conclude(bool relocated) const {
  const auto tolerance =
      static_cast<T>(std::min<double>(tolerance_, std::numeric_limits<T>::max()));
  dataset_.queue().launch(
      ConcludeIteration<T>{updates_.view(), labelling_.progress().view(), tolerance, relocated},
      {});
}

template <class T>
void Lloyd<T>::resume() const {
  dataset_.queue().fill(labelling_.progress().data() + kState, kRunning, sizeof(i32));
}

// Each empty cluster borrows one of the farthest rows for this update. A cluster that is still
// without weight then copies the heaviest.
template <class T>
void Lloyd<T>::relocate(i64 iteration) const {
  const Queue& queue = dataset_.queue();
  const std::vector<ClusterUpdate<T>> updates = updates_.to_host();
  std::vector<int> empty;
  for (int cluster = 0; cluster < options_.clusters; ++cluster) {
    if (updates[cluster].weight.value.high == 0) empty.push_back(cluster);
  }
  std::vector<Loan> loans;
  for (const i64 row : farthest_rows(pass(iteration), std::ssize(empty))) {
    loans.push_back({row, empty[loans.size()]});
  }
  const Buffer<Loan> on_device(queue, loans);
  const auto lend = [&](bool take_back) {
    queue.launch(Lend<T>{pass(iteration), on_device.view(), take_back},
                 shape_for_items(dataset_.job().device(), on_device.size(), dataset_.columns()));
  };
  resume();
  lend(false);
  update(iteration, -1);
  update(iteration, heaviest_of(updates_.to_host(), dataset_.job().data.weight_scale));
  lend(true);
  conclude(true);
}

// Farthest first, and of equally far rows the highest first; none if every row lies on its centre.
template <class T>
std::vector<i64> Lloyd<T>::farthest_rows(const Pass<T>& pass, i64 count) const {
  using Ranked = std::vector<std::pair<T, i64>>;
  const Buffer<T> distances(dataset_.queue(), dataset_.rows());
  // The farthest rows lie in as many spans at most, so only those are read.
  Ranked far_spans;
  for (const SpanCost<T>& cost : labelling_.costs(pass, distances.view())) {
    far_spans.emplace_back(cost.farthest, std::ssize(far_spans));
  }
  keep_greatest(far_spans, count);
  if (far_spans.empty() || far_spans[0].first == 0) return {};

  const Spans spans = dataset_.spans();
  Ranked far_rows;
  std::vector<T> host(spans.length);
  for (const auto& [farthest, span] : far_spans) {
    dataset_.queue().download(host.data(), distances.data() + spans.first(span),
                              spans.size(span) * i64{sizeof(T)});
    for (i64 slot = 0; slot < spans.size(span); ++slot) {
      far_rows.emplace_back(host[slot], spans.first(span) + slot);
    }
    if (std::ssize(far_rows) > 8 * count) keep_greatest(far_rows, count);
  }
  keep_greatest(far_rows, count);
  std::vector<i64> rows(far_rows.size());
  std::ranges::transform(far_rows, rows.begin(), &Ranked::value_type::second);
  return rows;
}

// In scikit-learn's words, which scripts and its own tests look for.
template <class T>
void Lloyd<T>::log(i64 iteration, int state) const {
  const auto digits = std::setprecision(std::numeric_limits<T>::max_digits10);
  const double inertia = labelling_.unscaled(labelling_.scaled_inertia(pass(iteration)));
  options_.log(concat(digits, "Iteration ", iteration, ", inertia ", inertia, "."));
  if (state == kSameLabels) {
    options_.log(concat("Converged at iteration ", iteration, ": strict convergence."));
  } else if (state == kSmallShift) {
    double shift = 0;
    for (const ClusterUpdate<T>& update : updates_.to_host()) shift += update.shift;
    options_.log(concat(digits, "Converged at iteration ", iteration, ": center shift ",
                        dataset_.unscaled(shift), " within tolerance ",
                        dataset_.unscaled(tolerance_), "."));
  }
}

template class Lloyd<float>;
template class Lloyd<double>;

}  // namespace smalt::kmeans
