// The CPU's search: a register-blocked product of a panel of rows with the centres, as a filter.
// A row is searched only when the centres have moved enough to use up its lead.
//
// Centres come in runs of kCentres slots. Only the least score of each slot and of each run is
// kept: a score near the best lies in both such a slot and such a run.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "backends/cpu/tuned/kmeans_mover.hpp"
#include "backends/cpu/tuned/kmeans_scorers.hpp"
#include "kernels/kmeans/leads.hpp"

namespace smalt::cpu {

// The centres that one row's minima do not rule out.
template <class T>
struct Survivors {
  static constexpr int kRows = ScorerShape<T>::kRows;
  static constexpr int kCentres = ScorerShape<T>::kCentres;

  const T* minima;  // One row's: of the slots, then of the runs.
  T limit;

  template <class Visit>
  SMALT_INLINE void for_each(int count, const Visit& visit) const {
    for (int run = 0; run * kCentres < count; ++run) {
      if (minima[i64{kCentres + run} * kRows] > limit) continue;
      for (int slot = 0; slot < min(kCentres, count - run * kCentres); ++slot) {
        if (!(minima[slot * kRows] > limit)) visit(run * kCentres + slot);
      }
    }
  }

  __attribute__((noinline)) int nearest(const kmeans::Pass<T>& pass, i64 row) const {
    return kmeans::nearest<kmeans::Solo>(pass.data, row, pass.centres, *this);
  }
};

template <class T, class Scorer>
struct FilterAndAssign : kmeans::NativeSearch<T> {
  using Base = kmeans::NativeSearch<T>;
  using Base::bound, Base::frame, Base::framed, Base::leads, Base::pass;

  static constexpr const char* kVariant = Scorer::kVariant;
  static constexpr int kVectors = Scorer::kVectors;
  static constexpr int kRows = Scorer::kRows;
  static constexpr int kCentres = Scorer::kCentres;
  static constexpr int kMostClusters = 1 << 23;  // Keeps tallies exact in T.

  View<i32> alarm;  // See Job::alarm.

  // Besides the Mover's.
  static constexpr i64 scratch_bytes(i64 columns, i64 clusters) {
    return (columns + kCentres + ceil_div(clusters, kCentres)) * kRows * i64{sizeof(T)};
  }

  void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    T* panel = group.scratch<T>(i64{pass.centres.columns} * kRows).data();
    T* minima = group.scratch<T>(i64{kCentres + runs()} * kRows).data();
    Relabeller relabeller(group, pass);

    const i64 rows = pass.data.rows.rows;
    const kmeans::Spans shares{rows, round_up(ceil_div(rows, group.count()), kRows)};
    const i64 end = shares.first(group.index()) + shares.size(group.index());
    i32 due[kLookAhead + 2 * kRows];
    int count = 0;
    for (i64 first = shares.first(group.index()); first < end; first += kLookAhead) {
      const bool is_last = first + kLookAhead >= end;
      count = collect_due(first, min(first + kLookAhead, end), due, count);
      if (count == 0) continue;
      std::fill_n(due + count, kRows, due[count - 1]);
      int done = 0;
      for (; count - done >= (is_last ? 1 : kRows); done += kRows) {
        search(due + done, count - done, panel, minima, relabeller);
      }
      count = max(count - done, 0);
      std::memmove(due, due + done, count * sizeof(i32));
    }
    relabeller.finish();
  }

 private:
  static constexpr int kLookAhead = 64 * kRows;
  static constexpr int kUndecided = -2;  // No row has it, not even one in no cluster.

  struct alignas(kVectorBytes) Verdicts {
    T best[kRows];
    T norm[kRows];
    T limit[kRows];
    T lead[kRows];
    i32 label[kRows];  // kUndecided where several centres survive.
  };

  int runs() const { return ceil_div(pass.centres.count, kCentres); }

  // Appends the rows whose lead is gone.
  SMALT_INLINE int collect_due(i64 first, i64 end, i32* due, int count) const {
    const kmeans::Leads<T> local = leads;
    const View<const i32> labels = pass.labels;
    for (i64 row = first; row < end; ++row) {
      const T left = local.after_pass(local.of_rows[row], labels[row]);
      local.of_rows[row] = left;
      due[count] = static_cast<i32>(row);
      count += left > 0 ? 0 : 1;
    }
    return count;
  }

  // Searches kRows of `count` rows. The last is repeated if there are fewer.
  __attribute__((noinline)) void search(const i32* rows, int count, T* panel, T* minima,
                                        Relabeller<T>& relabeller) const {
    const Matrix data = pass.data.rows;
    load_panel(data, rows, kRows, frame.origin.data(), frame.scale, panel);
    Verdicts verdicts;
    const Scorer scorer(panel, data.columns, verdicts.norm);
    std::fill_n(minima, kCentres * kRows, infinity<T>());
    const int run_count = runs();
    const int stride = ceil_div(kRows, run_count);
    const int last = min(2 * kRows, count);
    const RowPrefetcher prefetch(data);
    const T* centres = framed.data();
    for (int run = 0, next = kRows; run < run_count; ++run) {
      for (const int stop = min(next + stride, last); next < stop; ++next) prefetch(rows[next]);
      scorer.score(centres, minima, minima + i64{kCentres + run} * kRows);
      centres += Scorer::run_size(data.columns);
    }
    find_limits(minima, verdicts);
    judge(minima, verdicts);

    T* const row_leads = leads.of_rows.data();
    i32* const labels = pass.labels.data();
    int open[kRows];
    int opened = 0;
    const bool only_labels = relabeller.needs_only_labels();
    for (int lane = 0; lane < min(count, kRows); ++lane) {
      const i32 row = rows[lane];
      const i32 label = verdicts.label[lane];
      row_leads[row] = verdicts.lead[lane];
      if (only_labels && label != kUndecided) labels[row] = label;
      open[opened] = lane;
      opened += label != labels[row] ? 1 : 0;
    }
    for (const int lane : std::span(open, opened)) {
      const i32 label = verdicts.label[lane];
      // Such a row rules out no centre, so it always comes here.
      if (!alarm.empty() && !is_finite(verdicts.norm[lane]))
        std::atomic_ref<i32>{alarm[0]}.store(1);
      relabeller.assign(rows[lane], label != kUndecided
                                        ? label
                                        : Survivors<T>{minima + lane, verdicts.limit[lane]}.nearest(
                                              pass, rows[lane]));
    }
  }

  SMALT_INLINE void find_limits(const T* minima, Verdicts& verdicts) const {
    for (int lane = 0; lane < kRows; lane += kLanes<T>) {
      Vector<T> best = load(minima + lane);
      for (int slot = 1; slot < kCentres; ++slot)
        best = vector_min(best, load(minima + slot * kRows + lane));
      store<T>(verdicts.best + lane, best);
    }
    const kmeans::FilterBound<T> local = bound;
    for (int lane = 0; lane < kRows; ++lane) {
      verdicts.limit[lane] = local.threshold(verdicts.best[lane], verdicts.norm[lane]);
    }
  }

  // Finds which of `count` minima survives, or a negative number unless just one does, and lowers
  // `seconds` to the least of the others. Each survivor adds count + its index to a tally.
  static SMALT_INLINE void sift(const T* minima, int count, const T* limits, T* survivors,
                                T* seconds) {
    const Vector<T> base = broadcast(static_cast<T>(count));
    Vector<T> tallies[kVectors];
    Vector<T> least[kVectors];
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      tallies[v] = Vector<T>{};
      least[v] = load(seconds + v * kLanes<T>);
    }
    Vector<T> tag = base;
    for (int index = 0; index < count; ++index, tag += 1) {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, minima += kLanes<T>) {
        // Masks are cheaper than choices. A survivor becomes NaN, which the minimum passes over.
        const auto survives = ~(load(minima) > load(limits + v * kLanes<T>));
        using Mask = decltype(~survives);
        tallies[v] += bit_cast<Vector<T>>(bit_cast<Mask>(tag) & survives);
        least[v] =
            vector_min(least[v], bit_cast<Vector<T>>(bit_cast<Mask>(load(minima)) | survives));
      }
    }
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store<T>(survivors + v * kLanes<T>, tallies[v] < 2 * base ? tallies[v] - base : -base);
      store<T>(seconds + v * kLanes<T>, least[v]);
    }
  }

  SMALT_INLINE void judge(const T* minima, Verdicts& verdicts) const {
    const kmeans::FilterBound<T> local = bound;
    alignas(kVectorBytes) T slot[kRows];
    alignas(kVectorBytes) T run[kRows];
    alignas(kVectorBytes) T second[kRows];
    std::fill_n(second, kRows, local.range * local.range);
    sift(minima, kCentres, verdicts.limit, slot, second);
    sift(minima + kCentres * kRows, runs(), verdicts.limit, run, second);
    for (int lane = 0; lane < kRows; ++lane) {
      const bool alone = min(slot[lane], run[lane]) >= 0;
      const T lead = local.lead(verdicts.best[lane], second[lane], verdicts.norm[lane]);
      verdicts.label[lane] =
          static_cast<i32>(alone ? run[lane] * kCentres + slot[lane] : kUndecided);
      verdicts.lead[lane] = alone ? lead : 0;
    }
  }
};

}  // namespace smalt::cpu
