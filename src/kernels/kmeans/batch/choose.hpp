// Choosing each problem's best start.
#pragma once

#include "kernels/kmeans/batch/fits.hpp"

namespace smalt::kmeans {

template <class T>
struct Summary {
  Wide<T> inertia;  // In the problem's units.
  i32 iterations;   // Zero for a problem that was left to an ordinary fit.
};

// As in class Fit, a later start wins if its inertia is lower and its partition is another. A group
// takes a problem.
template <class T>
struct ChooseStarts {
  static constexpr const char* kHeader = "kernels/kmeans/batch/choose.hpp";

  Problems<T> problems;
  i64 starts;
  i64 spans;
  Outcomes<T> outcomes;
  View<Summary<T>> summaries;
  // With one start these three are empty, since its outcome is the result.
  View<i32> targets;  // [problem][cluster], for working.
  View<T> centres;
  View<i32> labels;

  void operator()(Group& group) const {
    for (const i64 problem : group.tasks(summaries.size())) {
      Summary<T> summary{};
      i64 best = -1;
      for (const i64 fit : Range<i64>(problem * starts, (problem + 1) * starts, 1)) {
        if (outcomes.iterations[fit] == 0) {
          summary = {};
          best = -1;
          break;
        }
        const Wide<T> inertia = inertia_of(group, fit);
        if (best >= 0 && (!(inertia < summary.inertia) || refines(group, problem, fit, best)))
          continue;
        summary = {inertia, outcomes.iterations[fit]};
        best = fit;
      }
      if (group.rank() == 0) summaries[problem] = summary;
      if (best < 0 || starts == 1) continue;
      copy<T>(group, outcomes.centres, best, centres, problem, problems.centre_values());
      copy<i32>(group, outcomes.labels, best, labels, problem, problems.rows);
    }
  }

 private:
  SMALT_INLINE Wide<T> inertia_of(const Group& group, i64 fit) const {
    Wide<T> inertia{};
    for (const i64 span : group.each(spans)) {
      const SpanCost<Bounded<T>> cost = outcomes.costs[fit * spans + span];
      inertia += cost.inertia;
    }
    return group.sum(inertia);
  }

  // Whether each cluster of `fit` lies within one of `other`. Rows without weight do not count.
  SMALT_INLINE bool refines(const Group& group, i64 problem, i64 fit, i64 other) const {
    const Data<T> data = problems.data_of(problem, {});
    const View<const i32> ours = outcomes.labels.slice(fit * problems.rows, problems.rows);
    const View<const i32> theirs = outcomes.labels.slice(other * problems.rows, problems.rows);
    const View<i32> target = targets.slice(problem * problems.clusters, problems.clusters);
    fill(group.as_part(0, 1), target, -1);
    group.barrier();
    int conflicts = 0;
    for (const i64 row : group.each(problems.rows)) {
      if (data.weight(row) == 0) continue;
      const i32 known = group.atomic_compare_exchange(target, ours[row], -1, theirs[row]);
      conflicts = known >= 0 && known != theirs[row] ? 1 : 0;
      if (conflicts != 0) break;
    }
    return group.max(conflicts) == 0;
  }

  template <class Value>
  static SMALT_INLINE void copy(const Group& group, View<const Value> from, i64 fit, View<Value> to,
                                i64 problem, i64 count) {
    for (const i64 at : group.each(count)) to[problem * count + at] = from[fit * count + at];
  }
};

}  // namespace smalt::kmeans
