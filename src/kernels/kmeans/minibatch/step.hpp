// The rest of a mini-batch step. As in Lloyd's iteration the device decides when to stop, so that
// the host can enqueue many steps at once.
#pragma once

#include "kernels/kmeans/minibatch/absorb.hpp"

namespace smalt::kmeans {

// Copies rows and their weights into a batch, where they are in no cluster yet.
template <class T>
struct GatherBatch {
  static constexpr const char* kHeader = "kernels/kmeans/minibatch/step.hpp";

  Data<T> data;
  View<const i32> indices;
  View<T> rows;
  View<T> weights;   // If wanted.
  View<i32> labels;  // If wanted.

  void operator()(Group& group) const {
    const i64 columns = data.columns();
    const i64 parts = target::Member::kSerial ? 1 : columns;  // Of a row, each for one member.
    for (const i64 item : group.items(indices.size() * parts)) {
      const i64 slot = item / parts;
      const i64 row = indices[slot];
      if constexpr (target::Member::kSerial) {
        widen(data.rows, row, 0, columns, rows.slice(slot * columns, columns).data());
      } else {
        rows[item] = element<T>(data.rows, row, item % parts);
      }
      if (item % parts != 0) continue;
      if (!weights.empty()) weights[slot] = data.weight(row);
      if (!labels.empty()) labels[slot] = -1;
    }
  }
};

// Moves centres onto rows of the batch. No cluster may be named twice.
template <class T>
struct ReassignCentres {
  static constexpr const char* kHeader = "kernels/kmeans/minibatch/step.hpp";

  Matrix rows;
  View<const Relocation> moves;
  View<T> centres;
  View<ClusterTally<T>> tallies;
  T shift_scale;

  void operator()(Group& group) const {
    for (const i64 index : group.tasks(moves.size())) {
      const Relocation move = moves[index];
      const View<T> centre = centres.slice(move.to * rows.columns, rows.columns);
      T shift = 0;
      for (const i64 column : group.each(rows.columns)) {
        const T value = element<T>(rows, move.row, column);
        const T step = (value - centre[column]) * shift_scale;
        shift += step * step;
        centre[column] = value;
      }
      shift = group.sum(shift);
      if (group.rank() != 0) continue;
      const ClusterTally<T> tally = tallies[move.to];
      tallies[move.to] = ClusterTally<T>{tally.inertia, tally.shift + shift};
    }
  }
};

// Light clusters are looked for while any has no weight, and else after ten rows for each cluster.
// Counts the batch, and tells whether this step looks.
SMALT_INLINE bool is_reassignment_due(i64& rows_since, i64 batch_rows, i64 clusters,
                                      bool has_weightless) {
  constexpr i64 kRowsPerCluster = 10;
  rows_since += batch_rows;
  const bool is_due = has_weightless || rows_since >= kRowsPerCluster * clusters;
  if (is_due) rows_since = 0;
  return is_due;
}

// NOLINTNEXTLINE(performance-enum-size): it is stored among the progress's words.
enum class Verdict : i32 { go_on = kRunning, reassign, small_shift, no_improvement };

// How far a fit has come.
template <class T>
struct StepRecord {
  Scaled<T> inertia;  // Of the last batch.
  Scaled<T> average;  // Exponentially weighted, from the second step on.
  Scaled<T> least_average;
  i64 steps;
  i64 steps_since_least;
  i64 rows_since_reassignment;
  i32 all_have_weight;
  Verdict verdict;
};

template <class T>
struct StepRules {
  i64 batch_rows;
  i64 patience;
  Wide<T> smoothing;  // The newest batch's share of the average.
  T tolerance;        // Of the scaled shift; negative for none.
  T reassignment_ratio;
};

// Runs as one group. If centres must be reassigned, the step stays open: the host draws their rows,
// and launches this again with `reassigned`.
template <class T>
struct ConcludeStep {
  static constexpr const char* kHeader = "kernels/kmeans/minibatch/step.hpp";

  View<const ClusterTally<T>> tallies;
  View<const T> weights;
  View<StepRecord<T>> records;  // Just one.
  View<i32> progress;
  StepRules<T> rules;
  bool reassigned;

  void operator()(Group& group) const {
    if (!reassigned && !is_running(progress)) return;
    Scaled<T> inertia{};
    Extremes all{0, infinity<T>(), 0};
    for (const i64 cluster : group.each(weights.size())) {
      const ClusterTally<T> tally = tallies[cluster];
      inertia += tally.inertia;
      all = all + Extremes{tally.shift, weights[cluster], weights[cluster]};
    }
    inertia = group.sum(inertia);
    all = group.sum(all);
    if (group.rank() != 0) return;

    StepRecord<T> record = records[0];
    const bool looks =
        !reassigned && is_reassignment_due(record.rows_since_reassignment, rules.batch_rows,
                                           weights.size(), record.all_have_weight == 0);
    record.all_have_weight = all.lightest > 0 ? 1 : 0;
    record.inertia = inertia;
    record.verdict = looks && all.lightest < rules.reassignment_ratio * all.heaviest
                         ? Verdict::reassign
                         : judge(record, all.shift);
    records[0] = record;
    progress[kState] = static_cast<i32>(record.verdict);
  }

 private:
  struct Extremes {
    T shift;
    T lightest;
    T heaviest;

    SMALT_INLINE Extremes operator+(Extremes other) const {
      return {shift + other.shift, min(lightest, other.lightest), max(heaviest, other.heaviest)};
    }
  };

  // The first step's inertia is the seeding's, and says nothing of convergence.
  SMALT_INLINE Verdict judge(StepRecord<T>& record, T shift) const {
    ++record.steps;
    if (record.steps <= 2) record.average = record.inertia;
    if (record.steps == 1) return Verdict::go_on;
    record.average += (record.inertia - record.average) * Scaled<T>::of(rules.smoothing);
    if (shift <= rules.tolerance) return Verdict::small_shift;
    ++record.steps_since_least;
    if (record.steps == 2 || record.average < record.least_average) {
      record.least_average = record.average;
      record.steps_since_least = 0;
    }
    return record.steps_since_least >= rules.patience ? Verdict::no_improvement : Verdict::go_on;
  }
};

}  // namespace smalt::kmeans
