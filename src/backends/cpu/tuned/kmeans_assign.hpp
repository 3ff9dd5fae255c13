// The CPU's search: a register-blocked product of a panel of rows with the centres, as a filter.
// A row is searched only when the centres have moved enough to use up its lead.
//
// Centres come in runs of kCentres slots. Only the least score of each slot and of each run is
// kept: a score near the best lies in both such a slot and such a run.
#pragma once

#include <algorithm>

#include "backends/cpu/tuned/kmeans_panel.hpp"
#include "kernels/kmeans/leads.hpp"

namespace smalt::cpu {

template <class T>
struct FilterAndAssign : kmeans::NativeSearch<T> {
  using Base = kmeans::NativeSearch<T>;
  using Base::bound, Base::frame, Base::framed, Base::leads, Base::pass;

  static constexpr const char* kVariant = "vector";
  static constexpr int kVectors = 3;
  static constexpr int kRows = kVectors * kLanes<T>;
  static constexpr int kCentres = kVectorRegisters / 4;
  static constexpr int kMostClusters = 1 << 23;  // Keeps tallies exact in T.

  // Besides the Settler's.
  static constexpr i64 scratch_bytes(i64 columns, i64 clusters) {
    return (columns + kCentres + ceil_div(clusters, kCentres)) * kRows * i64{sizeof(T)};
  }

  void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    T* panel = group.scratch<T>(i64{pass.centres.columns} * kRows).data();
    T* minima = group.scratch<T>(i64{kCentres + runs()} * kRows).data();
    kmeans::Settler<T> settler(group, pass);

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
        search(due + done, count - done, panel, minima, settler);
      }
      count = max(count - done, 0);
      std::memmove(due, due + done, count * sizeof(i32));
    }
    settler.finish();
  }

 private:
  static constexpr int kLookAhead = 64 * kRows;

  struct alignas(kVectorBytes) Verdicts {
    T best[kRows];
    T norm[kRows];
    T limit[kRows];
    T lead[kRows];
    i32 label[kRows];  // -1 where several centres survive.
  };

  struct Survivors {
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
  };

  int runs() const { return ceil_div(pass.centres.count, kCentres); }

  __attribute__((noinline)) int recheck(i64 row, Survivors survivors) const {
    return kmeans::nearest<kmeans::Solo>(pass.data, row, pass.centres, survivors);
  }

  // Scores one run. Kept apart, it has every register to itself.
  __attribute__((noinline)) static void multiply(const T* panel, const T* centres, i64 columns,
                                                 T* slots, T* run) {
    const T* const constants = centres + columns * kCentres;
    Vector<T> sums[kCentres][kVectors];
    SMALT_UNROLL
    for (int c = 0; c < kCentres; ++c) {
      SMALT_UNROLL
      for (Vector<T>& sum : sums[c]) sum = broadcast(constants[c]);
    }
    do {
      Vector<T> values[kVectors];
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, panel += kLanes<T>) values[v] = load(panel);
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c, ++centres) {
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[c][v] = multiply_add(values[v], broadcast(*centres), sums[c][v]);
        }
      }
    } while (centres != constants);
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vector<T> lowest = sums[0][v];
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c) {
        T* slot = slots + c * kRows + v * kLanes<T>;
        store<T>(slot, vector_min(sums[c][v], load(slot)));
        if (c != 0) lowest = vector_min(lowest, sums[c][v]);
      }
      store<T>(run + v * kLanes<T>, lowest);
    }
  }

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
  SMALT_INLINE void search(const i32* rows, int count, T* panel, T* minima,
                           kmeans::Settler<T>& settler) const {
    for (int lane = 0; lane < kRows; lane += kLanes<T>) {
      load_lanes(
          pass.data.rows, [=](int i) { return rows[lane + i]; }, frame.origin.data(), frame.scale,
          panel + lane, kRows);
    }
    std::fill_n(minima, kCentres * kRows, infinity<T>());
    const int stride = ceil_div(kRows, runs());
    for (int run = 0, next = kRows; run < runs(); ++run) {
      for (const int stop = min(min(next + stride, 2 * kRows), count); next < stop; ++next) {
        prefetch_row(pass.data.rows, rows[next]);
      }
      multiply(panel, &framed[i64{run} * kCentres * (pass.centres.columns + 1)],
               pass.centres.columns, minima, minima + i64{kCentres + run} * kRows);
    }
    Verdicts verdicts;
    find_limits(panel, minima, verdicts);
    judge(minima, verdicts);

    u64 open = 0;
    for (int lane = 0; lane < min(count, kRows); ++lane) {
      const i32 label = verdicts.label[lane];
      leads.of_rows[rows[lane]] = verdicts.lead[lane];
      open |= static_cast<u64>((label < 0) | (label != pass.labels[rows[lane]])) << lane;
    }
    for (; open != 0; open &= open - 1) {
      const int lane = __builtin_ctzll(open);
      const i32 label = verdicts.label[lane];
      settler.template assign<kmeans::Solo>(
          rows[lane],
          label >= 0 ? label : recheck(rows[lane], {minima + lane, verdicts.limit[lane]}));
    }
  }

  SMALT_INLINE void find_limits(const T* panel, const T* minima, Verdicts& verdicts) const {
    const i64 columns = pass.centres.columns;
    for (int lane = 0; lane < kRows; lane += kLanes<T>) {
      Vector<T> best = load(minima + lane);
      for (int slot = 1; slot < kCentres; ++slot)
        best = vector_min(best, load(minima + slot * kRows + lane));
      store<T>(verdicts.best + lane, best);
    }
    Vector<T> squares[kVectors] = {};
    for (i64 column = 0; column < columns; ++column) {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, panel += kLanes<T>) {
        squares[v] = multiply_add(load(panel), load(panel), squares[v]);
      }
    }
    for (int v = 0; v < kVectors; ++v) store<T>(verdicts.norm + v * kLanes<T>, squares[v]);
    const kmeans::FilterBound<T> local = bound;
    for (int lane = 0; lane < kRows; ++lane) {
      verdicts.norm[lane] = sqrt(verdicts.norm[lane]);
      verdicts.limit[lane] = local.threshold(verdicts.best[lane], verdicts.norm[lane]);
    }
  }

  // Finds which of `count` minima survives, or a negative number unless just one does, and lowers
  // `seconds` to the least of the others. Each survivor adds count + its index to a tally.
  static SMALT_INLINE void sift(const T* minima, int count, const T* limits, T* survivors,
                                T* seconds) {
    const Vector<T> base = broadcast(static_cast<T>(count));
    Vector<T> tallies[kVectors] = {};
    Vector<T> least[kVectors];
    for (int v = 0; v < kVectors; ++v) least[v] = load(seconds + v * kLanes<T>);
    Vector<T> tag = base;
    for (int index = 0; index < count; ++index, tag += 1) {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, minima += kLanes<T>) {
        const auto beaten = load(minima) > load(limits + v * kLanes<T>);
        tallies[v] = beaten ? tallies[v] : tallies[v] + tag;
        least[v] = beaten ? vector_min(least[v], load(minima)) : least[v];
      }
    }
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
      verdicts.label[lane] = static_cast<i32>(alone ? run[lane] * kCentres + slot[lane] : -1);
      verdicts.lead[lane] = alone ? lead : 0;
    }
  }
};

}  // namespace smalt::cpu
