// Lloyd's iteration for a batch. The device takes every decision that class Lloyd takes on the
// host.
#pragma once

#include "kernels/kmeans/batch/fits.hpp"
#include "kernels/kmeans/cosine/unit_scale.hpp"

namespace smalt::kmeans {

template <class Key>
struct Ranked {
  Key key;
  int index;
};

// The greatest key(index) below `count`; of equal ones, that of the highest index.
template <class Key, class KeyOf>
SMALT_INLINE Ranked<Key> greatest(const Group& group, int count, const KeyOf& key) {
  const auto greater = [](Ranked<Key> a, Ranked<Key> b) {
    if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
    return (a.index < b.index ? b.key < a.key : !(a.key < b.key)) ? a : b;
  };
  Ranked<Key> found{{}, -1};
  for (const int index : group.each(count)) found = greater(found, {key(index), index});
  return group.reduce(found, greater);
}

template <class T>
struct IterateArguments {
  // The middle four repeat. Groups can share any but kPrepare and kConclude.
  enum Step : u8 {
    kBegin = 1,
    kPrepare = 2,
    kSearch = 4,
    kUpdate = 8,
    kConclude = 16,
    kFinish = 32
  };

  Fits<T> fits;
  View<const T> initial;  // [fit][cluster][column]
  Outcomes<T> outcomes;
  Spans spans;         // Of their costs.
  View<i32> finished;  // Counts the fits that have no pass left.
  int max_iterations;
  bool is_cosine;
  int lanes;                       // The members that update one centre.
  Slot<ClusterUpdate<T>> updates;  // [cluster][lane]
  Slot<Relocation> relocations;
  Steps steps;
};

// A task is one fit. For `Search`, see ExhaustiveSteps. `Cost` takes MeasureCost's arguments.
template <class T, class Search = ExhaustiveSteps<T>, class Cost = MeasureCost<T>>
struct IterateFits : IterateArguments<T> {
  static constexpr const char* kHeader = "kernels/kmeans/batch/iterate.hpp";
  static constexpr const char* kVariant = Search::kVariant;
  using Base = IterateArguments<T>;
  using Base::fits, Base::lanes, Base::outcomes, Base::spans, Base::steps, Base::updates;

  void operator()(Group& group) const {
    const i64 index = steps.task(group);
    const FitState<T> fit(fits, index, fits.arena.take(group, index));
    const Group part = steps.part(group);
    if (steps.has(Base::kBegin)) begin(part, fit, index);
    // The loop starts with kUpdate, so that one launch can take the steps between two searches.
    for (bool has_searched = !steps.has(Base::kBegin); steps.has(kLoop); has_searched = true) {
      if (!is_running(fit.progress())) break;
      if (has_searched && steps.has(Base::kUpdate) && !fit.is_last_pass()) {
        update(part, fit, -1);
        // It spares the one group that concludes a whole pass over the rows.
        if (!steps.has(Base::kConclude) && has_empty_cluster(part, fit))
          measure(part, fit, index, fit[fits.gaps]);
      }
      if (has_searched && steps.has(Base::kConclude)) conclude(part, fit, index);
      if (steps.has(Base::kPrepare)) Search::prepare(part, fit);
      if (steps.has(Base::kSearch)) Search::run(part, fit);
      if (steps.mask != Steps::kAll) break;
    }
    if (steps.has(Base::kFinish)) finish(part, fit, index);
  }

 private:
  static constexpr u32 kLoop = Base::kPrepare | Base::kSearch | Base::kUpdate | Base::kConclude;

  // Of the clusters. A group then needs no other's centres.
  SMALT_INLINE Tasks share_of(const Group& part) const {
    const i64 clusters = fits.problems.clusters;
    return {clusters * part.index() / part.count(), clusters * (part.index() + 1) / part.count()};
  }

  SMALT_INLINE void begin(const Group& part, const FitState<T>& fit, i64 index) const {
    if (part.index() == 0) {
      fill(part.as_part(0, 1), fit.progress(), 0);
      part.barrier();
      if (fit.units.depth == 0) stop(part, fit);
    }
    if (fit.units.depth == 0) return;
    fits.problems.stage(part, fit.problem, fit[fits.copy]);
    fill(part, fit[fits.labels], -1);
    fill(part, fit[fits.words], 0);
    fill(part, fit[fits.gaps], 0);
    fill(part, fit[fits.previous], 0);
    const i64 columns = fits.problems.columns;
    const i64 size = fits.problems.centre_values();
    const View<const T> given = this->initial.slice(index * size, size);
    const View<T> centres = fit[fits.centres].slice(0, size);
    const Tasks own = share_of(part);
    for (const i64 at :
         Range<i64>(own.first * columns + part.rank(), own.end * columns, part.size()))
      centres[at] = given[at];
    part.barrier();
    if (this->is_cosine) project(part, centres, given);
  }

  SMALT_INLINE void stop(const Group& group, const FitState<T>& fit) const {
    if (group.rank() == 0) {
      fit.progress()[kState] = kSameLabels;
      group.atomic_add(this->finished, 0, 1);
    }
    group.barrier();
  }

  SMALT_STEP void update(Group part, FitState<T> fit, int heaviest) const {
    const UpdateCentres<T> rule{fit.pass(), fit.centres(1), {}, fit.units.scale, heaviest};
    const Tasks own = share_of(part);
    const Range<int> items(own.first * lanes + part.rank(), own.end * lanes, part.size());
    const int columns = fits.problems.columns;
    for (const int item : items)
      fit[updates][item] = rule.update(item / lanes, {item % lanes, columns, lanes});
    part.barrier();
    if (!this->is_cosine) return;

    project(part, rule.next, rule.pass.centres.values);
    for (const int item : items) {
      ClusterUpdate<T> projected = fit[updates][item];
      projected.shift = 0;
      for (const int at :
           Range(item / lanes * columns + item % lanes, (item / lanes + 1) * columns, lanes)) {
        const T step = (T{rule.next[at]} - T{rule.pass.centres.values[at]}) * fit.units.scale;
        if (step == 0) continue;
        projected.shift = max(projected.shift + step * step, power_of_two<T>(-Real<T>::kBias));
      }
      fit[updates][item] = projected;
    }
    part.barrier();
  }

  // As ProjectCentres, but a member has a whole centre, since here a group has many.
  SMALT_STEP void project(Group part, View<T> means, View<const T> old) const {
    const int columns = fits.problems.columns;
    const Tasks own = share_of(part);
    for (const i64 cluster : Range<i64>(own.first + part.rank(), own.end, part.size())) {
      const View<T> mean = means.slice(cluster * columns, columns);
      const auto scale = UnitScale<T>::of(columns, [&](i64 column) -> T { return mean[column]; });
      for (int column = 0; column < columns; ++column)
        mean[column] = scale.is_zero() ? T{old[cluster * columns + column]} : scale(mean[column]);
    }
    part.barrier();
  }

  SMALT_INLINE void conclude(const Group& group, const FitState<T>& fit, i64 index) const {
    const View<i32> progress = fit.progress();
    const bool is_over = fit.is_last_pass() || fit.is_crowded();
    group.barrier();
    if (is_over) return stop(group, fit);
    bool relocated = false;
    for (;; relocated = true) {
      run_step(group, ConcludeIteration<T>{fit[updates], progress, fit.units.tolerance, relocated});
      if (progress[kState] != kHasEmptyCluster) break;
      if (steps.has(Base::kUpdate)) measure(group, fit, index, fit[fits.gaps]);
      relocate(group, fit, index);
    }
    const int state = progress[kState];
    group.barrier();
    // With the same labels and no relocation, the update changed nothing.
    if (state == kSameLabels && !relocated) return stop(group, fit);
    if (group.rank() == 0) {
      const bool is_last = state != kRunning || progress[kIterations] >= this->max_iterations;
      progress[kIsLastPass] = is_last ? 1 : 0;
      progress[kCrowding] = 0;
      progress[kState] = kRunning;
    }
    group.barrier();
  }

  SMALT_INLINE View<SpanCost<Bounded<T>>> costs_of(i64 index) const {
    return outcomes.costs.slice(index * spans.count(), spans.count());
  }

  // `distances` may be empty.
  SMALT_STEP void measure(Group part, FitState<T> fit, i64 index, View<T> distances) const {
    run_step(part, Cost{fit.pass(), spans, costs_of(index), distances, Tasks{0, spans.count()}});
  }

  SMALT_STEP Scaled<T> weight_of(Sums sums, int cluster) const {
    const Scaled<T> total = sums.total<T>(cluster, fits.problems.columns);
    return Scaled<T>::of(total.value, total.exponent);
  }

  // The first from `cluster` on, or else the number of clusters.
  SMALT_INLINE int next_empty(const Group& group, const Sums& sums, int cluster) const {
    const int end = fits.problems.clusters;
    for (cluster += group.rank(); cluster < end && weight_of(sums, cluster).value.high != 0;)
      cluster += group.size();
    return group.min(min(cluster, end));
  }
  SMALT_INLINE bool has_empty_cluster(const Group& group, const FitState<T>& fit) const {
    return next_empty(group, fit.pass().sums, 0) < fits.problems.clusters;
  }

  // Each empty cluster borrows one of the farthest rows for this update, unless every row lies on
  // its centre. A cluster that is still without weight then copies the heaviest. The rows'
  // distances have been measured into their gaps, so every row must then be searched anew.
  SMALT_INLINE void relocate(const Group& group, const FitState<T>& fit, i64 index) const {
    const Sums sums = fit.pass().sums;
    const int clusters = fits.problems.clusters;
    int count = 0;
    for (int cluster = -1; (cluster = next_empty(group, sums, cluster + 1)) < clusters; ++count) {
      const Ranked<T> far = take_farthest(group, fit[fits.gaps], costs_of(index));
      if (far.key < 0 || (far.key == 0 && count == 0)) break;
      if (group.rank() == 0) fit[this->relocations][count] = Relocation{far.index, cluster};
    }
    if (group.rank() == 0) fit.progress()[kState] = kRunning;
    group.barrier();
    fill(group, fit[fits.gaps], 0);

    move_rows(group, fit, count, false);
    // Counting down makes the lowest of equally heavy clusters the greatest.
    const auto weight = [&](int place) { return weight_of(sums, clusters - 1 - place); };
    update(group, fit, clusters - 1 - greatest<Scaled<T>>(group, clusters, weight).index);
    move_rows(group, fit, count, true);
  }

  SMALT_STEP void move_rows(Group group, FitState<T> fit, int count, bool undo) const {
    run_step(group, RelocateRows<T>{fit.pass(), fit[this->relocations].slice(0, count), undo});
  }

  // Finds the farthest row by way of its span, and marks it as a row without weight is marked.
  SMALT_INLINE Ranked<T> take_farthest(const Group& group, View<T> distances,
                                       View<SpanCost<Bounded<T>>> costs) const {
    const auto cost = [&](int span) -> SpanCost<Bounded<T>> { return costs[span]; };
    const int span =
        greatest<T>(group, costs.size(), [&](int at) { return cost(at).farthest; }).index;
    const View<T> own = distances.slice(spans.first(span), spans.size(span));
    const Ranked<T> far = greatest<T>(group, own.size(), [&](int at) -> T { return own[at]; });
    const Ranked<T> runner_up = greatest<T>(
        group, own.size(), [&](int at) { return at == far.index ? T{-1} : T{own[at]}; });
    if (group.rank() == 0) {
      own[far.index] = -1;
      costs[span] = SpanCost<Bounded<T>>{{}, runner_up.key};
    }
    return {far.key, static_cast<int>(spans.first(span)) + far.index};
  }

  SMALT_INLINE void finish(const Group& part, const FitState<T>& fit, i64 index) const {
    const bool is_given_up = fit.units.depth == 0 || fit.is_crowded();
    if (part.index() == 0 && part.rank() == 0)
      outcomes.iterations[index] = is_given_up ? 0 : i32{fit.progress()[kIterations]};
    if (is_given_up) return;
    const View<const i32> labels = fit[fits.labels];
    for (const i64 row : part.items(labels.size()))
      outcomes.labels[index * labels.size() + row] = labels[row];
    const View<const T> centres = fit.centres();
    for (const i64 at : part.items(centres.size()))
      outcomes.centres[index * centres.size() + at] = centres[at];
    measure(part, fit, index, {});
  }
};

}  // namespace smalt::kmeans
