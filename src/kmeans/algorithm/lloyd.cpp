#include "kmeans/algorithm/lloyd.hpp"

#include <cmath>
#include <iomanip>
#include <limits>

#include "kernels/kmeans/cosine/project.hpp"
#include "smalt/backend/pacer.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {
namespace {

template <class T>
int heaviest_of(const std::vector<ClusterUpdate<T>>& updates) {
  const auto weight = [](const ClusterUpdate<T>& update) { return to_total(update.weight); };
  const auto heaviest = std::ranges::max_element(updates, {}, weight);
  return weight(*heaviest) > 0 ? static_cast<int>(heaviest - updates.begin()) : -1;
}

}  // namespace

template <class T>
Lloyd<T>::Lloyd(const Source<T>& source, const SumsFormat& format, Total tolerance,
                Labelling<T>& labelling, const KMeansOptions& options)
    : source_(source),
      labelling_(labelling),
      options_(options),
      tolerance_(tolerance),
      shift_scale_(scale_for<T>(std::sqrt(tolerance), 0)),
      bottoms_(source.queue(), format.bottoms),
      words_(source.queue(), options.clusters * format.depth * bottoms_.size()),
      depth_(format.depth),
      updates_(source.queue(), options.clusters) {}

template <class T>
Solution<T> Lloyd<T>::run(Buffer<T> centres) {
  constexpr i64 kLongestBatch = 8;
  const Queue& queue = source_.queue();
  centres_[1] = Buffer<T>(queue, centres.size());
  centres_[0] = std::move(centres);
  labelling_.reset();
  queue.fill(words_.data(), 0, words_.bytes());
  if (options_.metric == Metric::cosine) queue.fill(updates_.data(), 0, updates_.bytes());
  project(0, centres_[0].view());

  const i64 limit = std::min<i64>(options_.max_iterations, std::numeric_limits<i32>::max());
  Pacer pacer(source_.device(), options_.log ? 1 : kLongestBatch);
  std::vector<i32> progress(kProgressWords);
  bool relocated = false;
  while (progress[kState] == kRunning && progress[kIterations] < limit) {
    const i64 first = progress[kIterations];
    if (options_.progress) options_.progress(first, limit);
    for (const i64 iteration : Range<i64>(first, std::min(first + pacer.next_batch(), limit), 1)) {
      labelling_.assign(pass(iteration).centres, pass(iteration).sums);
      const bool are_means = iteration > 0 && !relocated && options_.metric != Metric::cosine;
      update(iteration, -1, are_means ? labelling_.touched() : View<const u8>());
      conclude(false);
    }
    progress = labelling_.progress().to_host();
    relocated = progress[kState] == kHasEmptyCluster;
    if (relocated) {
      relocate(progress[kIterations]);
      progress = labelling_.progress().to_host();
    }
    if (options_.log) log(first, progress[kState]);
    source_.poll()();
  }

  const i64 iterations = progress[kIterations];
  if (options_.progress) options_.progress(iterations, iterations);
  // With the same labels and no relocation, the last update changed nothing.
  if (progress[kState] != kSameLabels || relocated) {
    resume();
    labelling_.assign(pass(iterations).centres, {});
  }
  const Total inertia = labelling_.inertia(pass(iterations).centres);
  return {std::move(centres_[iterations % 2]), inertia, iterations};
}

template <class T>
Pass<T> Lloyd<T>::pass(i64 iteration) const {
  return {{},
          {centres_[iteration % 2].view(), source_.problem().clusters, source_.problem().columns},
          {},
          {words_.view(), bottoms_.view(), depth_},
          labelling_.progress().view()};
}

template <class T>
LaunchShape Lloyd<T>::shape_for_centres() const {
  LaunchShape shape = shape_for_tasks(source_.device(), options_.clusters, 32 * words_.size());
  shape.group_size = std::min(source_.problem().columns, shape.group_size);
  if (source_.device().throughput.needs_many_members()) shape.groups = options_.clusters;
  return shape;
}

template <class T>
void Lloyd<T>::update(i64 iteration, int heaviest, View<const u8> touched) const {
  const View<T> next = centres_[(iteration + 1) % 2].view();
  source_.queue().launch(
      UpdateCentres<T>{pass(iteration), next, updates_.view(), shift_scale_, heaviest, touched},
      shape_for_centres());
  project(iteration, next);
}

template <class T>
void Lloyd<T>::project(i64 iteration, View<T> centres) const {
  if (options_.metric != Metric::cosine) return;
  const Pass<T> last = pass(iteration);
  LaunchShape shape = shape_for_centres();
  shape.scratch_bytes = ProjectCentres<T>::kScratchBytes;
  source_.queue().launch(
      ProjectCentres<T>{last.centres, centres, updates_.view(), last.progress, shift_scale_},
      shape);
}

template <class T>
void Lloyd<T>::conclude(bool relocated) const {
  const auto tolerance = static_cast<T>(
      std::min<Total>(tolerance_ * shift_scale_ * shift_scale_, std::numeric_limits<T>::max()));
  source_.queue().launch(
      ConcludeIteration<T>{updates_.view(), labelling_.progress().view(), tolerance, relocated},
      {});
}

template <class T>
void Lloyd<T>::resume() const {
  source_.queue().fill(labelling_.progress().data() + kState, kRunning, sizeof(i32));
}

// Each empty cluster borrows one of the farthest rows for this update, unless every row lies on its
// centre. A cluster that is still without weight then copies the heaviest.
template <class T>
void Lloyd<T>::relocate(i64 iteration) const {
  const Queue& queue = source_.queue();
  const std::vector<ClusterUpdate<T>> updates = updates_.to_host();
  std::vector<int> empty;
  for (int cluster = 0; cluster < options_.clusters; ++cluster) {
    if (updates[cluster].weight.value.high == 0) empty.push_back(cluster);
  }
  Pass<T> far_pass = pass(iteration);
  const FarRows<T> far = labelling_.farthest(far_pass.centres, std::ssize(empty));
  far_pass.data = far.data;
  far_pass.labels = far.labels;
  std::vector<Relocation> relocations;
  if (!far.ranked.empty() && far.ranked[0].first > 0) {
    for (const auto& [distance, row] : far.ranked)
      relocations.push_back({row, empty[relocations.size()]});
  }
  const Buffer<Relocation> on_device(queue, relocations);
  const auto move_rows = [&](bool undo) {
    queue.launch(RelocateRows<T>{far_pass, on_device.view(), undo},
                 shape_for_items(source_.device(), on_device.size(), source_.problem().columns));
  };
  resume();
  move_rows(false);
  update(iteration, -1);
  update(iteration, heaviest_of(updates_.to_host()));
  move_rows(true);
  conclude(true);
}

// In scikit-learn's words, which scripts and its own tests look for.
template <class T>
void Lloyd<T>::log(i64 iteration, int state) const {
  const auto digits = std::setprecision(std::numeric_limits<T>::max_digits10);
  const Total inertia = labelling_.inertia(pass(iteration).centres);
  options_.log(concat(digits, "Iteration ", iteration, ", inertia ", inertia, "."));
  if (state == kSameLabels) {
    options_.log(concat("Converged at iteration ", iteration, ": strict convergence."));
  } else if (state == kSmallShift) {
    Total shift = 0;
    for (const ClusterUpdate<T>& update : updates_.to_host()) shift += update.shift;
    options_.log(concat(digits, "Converged at iteration ", iteration, ": center shift ",
                        shift / shift_scale_ / shift_scale_, " within tolerance ", tolerance_,
                        "."));
  }
}

template class Lloyd<float>;
template class Lloyd<double>;

}  // namespace smalt::kmeans
