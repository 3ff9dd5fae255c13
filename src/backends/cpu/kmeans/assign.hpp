// The CPU's search. Each thread takes a contiguous share of the rows, and does the whole assignment
// step for them:
//
// 1. Update the rows' Hamerly gaps, and collect the rows whose gap is used up.
// 2. Pack kRows of those into a panel, and score it against every centre with a GEMM microkernel.
// 3. Find each row's threshold. A sole survivor is the label; among several, nearest() decides.
//
// The microkernel takes kCentres centres at a time, called a run; a centre's place in its run is
// its slot. Only the minimum score of each run and of each slot is stored. A survivor's run and
// slot both have a minimum within the threshold, so the candidates are where such runs and such
// slots cross.
//
// A row with very many candidates is crowded. It is left for a second launch, with DirectScorer.
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <span>

#include "backends/cpu/kmeans/scorers.hpp"
#include "backends/cpu/kmeans/sums.hpp"
#include "kernels/kmeans/hamerly.hpp"
#include "kernels/kmeans/ties.hpp"

namespace smalt::cpu {

// The centres that one row's minima do not rule out.
template <class T>
struct Survivors {
  static constexpr int kRows = ScorerShape<T>::kRows;
  static constexpr int kCentres = ScorerShape<T>::kCentres;

  const T* minima;  // This row's, kRows apart: of each slot, then of each run.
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

  // The same, for a row that ties with many of them.
  __attribute__((noinline)) int break_ties(const kmeans::NativeSearch<T>& search,
                                           const kmeans::CentreNotes<T>& notes, i64 row) const {
    using Sparse = kmeans::SparseRow<T>;
    const kmeans::Pass<T>& pass = search.pass;
    const kmeans::Distinct<Survivors> distinct{*this, notes.duplicates};
    const int most = Sparse::most_columns(pass.data.columns());
    i32 columns[Sparse::kMostColumns + 1];
    int count = 0;
    for (int column = 0; column < pass.data.columns() && count <= most; ++column) {
      if (kmeans::element<T>(pass.data.rows, row, column) != search.frame.origin[column])
        columns[count++] = column;
    }
    if (count <= most) {
      const Sparse sparse{pass, search.frame, row, {columns, count}};
      const auto best = sparse.best_of(distinct, notes.squares);
      if (sparse.is_settled_by(best)) return best.label;
    }
    return kmeans::nearest<kmeans::Solo>(pass.data, row, pass.centres, distinct);
  }

  // Counts padding too.
  SMALT_INLINE i64 size(int runs) const {
    const auto within = [&](int first, int count) {
      i64 found = 0;
      for (i64 at = first; at < first + count; ++at) found += minima[at * kRows] > limit ? 0 : 1;
      return found;
    };
    return within(0, kCentres) * within(kCentres, runs);
  }
};

// What a launch counts.
enum TallyWord : u8 { kSearchedRows, kCrowdedRows, kTallyWords };

template <class T, class Scorer>
struct FilterAndAssign : kmeans::NativeSearch<T> {
  using Base = kmeans::NativeSearch<T>;
  using Base::bound, Base::frame, Base::framed, Base::hamerly, Base::pass;

  static constexpr const char* kVariant = Scorer::kVariant;
  static constexpr int kVectors = Scorer::kVectors;
  static constexpr int kRows = Scorer::kRows;
  static constexpr int kCentres = Scorer::kCentres;
  static constexpr int kMostClusters = 1 << 23;  // Keeps centres' indices exact in T.

  View<i32> nonfinite_flag;  // See Job::nonfinite_flag.
  // Zeros at first. Without it no row counts as crowded.
  View<i64> tally = {};
  // For DirectScorer, which settles crowded rows itself, and may be given only those of the launch
  // before it.
  kmeans::CentreNotes<T> notes = {};
  bool takes_only_crowded = false;

  // For the panel and the minima. A SumsUpdater needs more.
  static constexpr i64 scratch_bytes(i64 columns, i64 clusters) {
    return (columns + kCentres + ceil_div(clusters, kCentres)) * kRows * i64{sizeof(T)};
  }

  void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    T* panel = group.scratch<T>(i64{pass.centres.columns} * kRows).data();
    T* minima = group.scratch<T>(i64{kCentres + runs()} * kRows).data();
    VectorLabelWriter writer(group, pass);

    const i64 rows = pass.data.rows.rows;
    const kmeans::Spans shares{rows, round_up(ceil_div(rows, group.count()), kRows)};
    const i64 end = shares.first(group.index()) + shares.size(group.index());
    i32 due[kLookAhead + 2 * kRows];
    int count = 0;
    i64 counts[kTallyWords] = {};
    for (i64 first = shares.first(group.index()); first < end; first += kLookAhead) {
      const bool is_last = first + kLookAhead >= end;
      count = collect_due(first, min(first + kLookAhead, end), due, count);
      if (count == 0) continue;
      std::fill_n(due + count, kRows, due[count - 1]);
      // Search whole panels, and carry the remaining rows over to the next round.
      int done = 0;
      for (; count - done >= (is_last ? 1 : kRows); done += kRows) {
        counts[kSearchedRows] += min(count - done, kRows);
        counts[kCrowdedRows] += search(due + done, count - done, panel, minima, writer);
      }
      count = max(count - done, 0);
      std::memmove(due, due + done, count * sizeof(i32));
    }
    writer.finish();
    for (const i64 word : group.each(tally.size())) group.atomic_add(tally, word, counts[word]);
  }

 private:
  static constexpr int kLookAhead = 64 * kRows;
  static constexpr int kUndecided = -2;  // No row has it, not even one in no cluster.
  static constexpr bool kIsDirect = is_same<Scorer, DirectScorer<T>>;
  static constexpr T kCrowdedGap = -std::numeric_limits<T>::infinity();  // Marks such a row.

  struct alignas(kVectorBytes) PanelResults {
    T best[kRows];
    T norm[kRows];
    T limit[kRows];
    T gap[kRows];
    i32 label[kRows];  // kUndecided where several centres survive.
  };

  int runs() const { return ceil_div(pass.centres.count, kCentres); }

  // With more candidates than this, nearest() would take longer than a second search.
  i64 most_candidates() const {
    constexpr i64 kFewest = kCentres;
    constexpr i64 kSlowdown = 6;   // Of a distance, against a score.
    constexpr i64 kOverhead = 64;  // Of a distance, in columns.
    const i64 columns = pass.centres.columns;
    return max(kFewest, pass.centres.count * columns / (kSlowdown * (columns + kOverhead)));
  }

  // Updates the gaps of these rows, and appends to `due` those that must be searched. Returns the
  // new count. It always stores and only sometimes advances, to avoid an unpredictable branch.
  SMALT_INLINE int collect_due(i64 first, i64 end, i32* due, int count) const {
    const kmeans::HamerlyBounds<T> local = hamerly;
    const View<const i32> labels = pass.labels;
    if (kIsDirect && takes_only_crowded) {
      for (i64 row = first; row < end; ++row) {
        due[count] = static_cast<i32>(row);
        count += local.gaps[row] == kCrowdedGap ? 1 : 0;
      }
      return count;
    }
    for (i64 row = first; row < end; ++row) {
      const T gap = local.after_pass(local.gaps[row], labels[row]);
      local.gaps[row] = gap;
      due[count] = static_cast<i32>(row);
      count += gap > 0 ? 0 : 1;
    }
    return count;
  }

  // Searches the first kRows of `count` rows. The caller repeats the last row if there are fewer.
  // Returns how many were crowded.
  __attribute__((noinline)) int search(const i32* rows, int count, T* panel, T* minima,
                                       VectorLabelWriter<T>& writer) const {
    // Pack the panel.
    const Matrix data = pass.data.rows;
    load_panel(data, rows, kRows, kIsDirect ? nullptr : frame.origin.data(),
               kIsDirect ? 1 : frame.scale, panel);
    PanelResults results;
    const Scorer scorer(panel, data.columns, results.norm);

    // The GEMM, a run at a time. Prefetches of the next panel's rows are spread over the runs.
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

    // The epilogue, in vectors: thresholds, sole survivors and new gaps.
    find_limits(minima, results);
    pick_labels(minima, results);

    // Store the gaps, and pick out the rows whose label is new or undecided.
    T* const gaps = hamerly.gaps.data();
    i32* const labels = pass.labels.data();
    int pending[kRows];
    int pending_count = 0;
    const bool only_labels = writer.needs_only_labels();
    for (int lane = 0; lane < min(count, kRows); ++lane) {
      const i32 row = rows[lane];
      const i32 label = results.label[lane];
      gaps[row] = results.gap[lane];
      if (only_labels && label != kUndecided) labels[row] = label;
      pending[pending_count] = lane;
      pending_count += label != labels[row] ? 1 : 0;
    }

    // Resolve those exactly, and update the sums.
    int crowded = 0;
    for (const int lane : std::span(pending, pending_count)) {
      const i32 row = rows[lane];
      // A row that is not finite rules out no centre, so it always comes here.
      if (!nonfinite_flag.empty() && !is_finite(results.norm[lane]))
        std::atomic_ref<i32>{nonfinite_flag[0]}.store(1);
      const Survivors<T> survivors{minima + lane, results.limit[lane]};
      if (results.label[lane] != kUndecided) {
        writer.assign(row, results.label[lane]);
      } else if (tally.empty() ||
                 survivors.size(run_count) <= (kIsDirect ? kCentres : most_candidates())) {
        writer.assign(row, survivors.nearest(pass, row));
      } else if constexpr (kIsDirect) {
        ++crowded;
        writer.assign(row, survivors.break_ties(*this, notes, row));
      } else {
        ++crowded;
        gaps[row] = kCrowdedGap;
      }
    }
    return crowded;
  }

  SMALT_INLINE void find_limits(const T* minima, PanelResults& results) const {
    for (int lane = 0; lane < kRows; lane += kLanes<T>) {
      Vector<T> best = load(minima + lane);
      for (int slot = 1; slot < kCentres; ++slot)
        best = vector_min(best, load(minima + slot * kRows + lane));
      store<T>(results.best + lane, best);
    }
    const kmeans::FilterBound<T> local = bound;
    for (int lane = 0; lane < kRows; ++lane) {
      results.limit[lane] = local.threshold(results.best[lane], results.norm[lane]);
    }
  }

  // For each row, finds the index of the only one of `count` minima that is within its limit, or a
  // negative number if there is not exactly one. Also lowers `seconds` to the least minimum beyond
  // the limit. Each survivor adds the tag count + index to a sum, which is therefore at least
  // `count`, and below twice that, only if there was just one.
  static SMALT_INLINE void find_sole_survivor(const T* minima, int count, const T* limits,
                                              T* survivors, T* seconds) {
    const Vector<T> base = broadcast(static_cast<T>(count));
    Vector<T> tag_sums[kVectors];
    Vector<T> least[kVectors];
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      tag_sums[v] = Vector<T>{};
      least[v] = load(seconds + v * kLanes<T>);
    }
    Vector<T> tag = base;
    for (int index = 0; index < count; ++index, tag += 1) {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, minima += kLanes<T>) {
        // Masks are cheaper than blends. One makes a survivor NaN, which vector_min ignores.
        const auto survives = ~(load(minima) > load(limits + v * kLanes<T>));
        using Mask = decltype(~survives);
        tag_sums[v] += bit_cast<Vector<T>>(bit_cast<Mask>(tag) & survives);
        least[v] =
            vector_min(least[v], bit_cast<Vector<T>>(bit_cast<Mask>(load(minima)) | survives));
      }
    }
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store<T>(survivors + v * kLanes<T>, tag_sums[v] < 2 * base ? tag_sums[v] - base : -base);
      store<T>(seconds + v * kLanes<T>, least[v]);
    }
  }

  // A row with one surviving slot and one surviving run has its label, and gets a new Hamerly gap.
  SMALT_INLINE void pick_labels(const T* minima, PanelResults& results) const {
    const kmeans::FilterBound<T> local = bound;
    alignas(kVectorBytes) T slot[kRows];
    alignas(kVectorBytes) T run[kRows];
    alignas(kVectorBytes) T second[kRows];
    std::fill_n(second, kRows, local.range * local.range);
    find_sole_survivor(minima, kCentres, results.limit, slot, second);
    find_sole_survivor(minima + kCentres * kRows, runs(), results.limit, run, second);
    for (int lane = 0; lane < kRows; ++lane) {
      const bool alone = min(slot[lane], run[lane]) >= 0;
      const T gap = local.hamerly_gap(results.best[lane], second[lane], results.norm[lane]);
      results.label[lane] =
          static_cast<i32>(alone ? run[lane] * kCentres + slot[lane] : kUndecided);
      results.gap[lane] = alone ? (kIsDirect ? gap * frame.scale : gap) : 0;
    }
  }
};

}  // namespace smalt::cpu
