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
// A row with very many candidates is crowded. It is left for a later launch, with a finer filter.
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <span>

#include "backends/cpu/kmeans/filter.hpp"
#include "backends/cpu/kmeans/repeats.hpp"
#include "backends/cpu/kmeans/shortcuts.hpp"
#include "backends/cpu/kmeans/sparse.hpp"
#include "backends/cpu/kmeans/sums.hpp"
#include "backends/cpu/kmeans/survivors.hpp"
#include "kernels/kmeans/hamerly.hpp"

namespace smalt::cpu {

// Some consecutive rows, and a list to which those that are due are appended.
struct DueRows {
  i64 first;
  i64 end;
  i32* list;
  int count;

  // Returns the new count. It always stores and only sometimes advances, to avoid an unpredictable
  // branch.
  template <class IsDue>
  SMALT_INLINE int append(const IsDue& is_due) const {
    int length = count;
    for (i64 row = first; row < end; ++row) {
      list[length] = static_cast<i32>(row);
      length += is_due(row) ? 1 : 0;
    }
    return length;
  }
};

// Takes a group's share of the rows, and calls process(rows, count) for each `Rows` of those that
// collect(DueRows) appends. The call is for the first `Rows` of the `count` that are listed. If
// there are fewer, the last is repeated.
template <int Rows, class Collect, class Process>
SMALT_INLINE void for_each_panel(const Group& group, i64 rows, const Collect& collect,
                                 const Process& process) {
  constexpr int kLookAhead = 64 * Rows;
  const kmeans::Spans shares{rows, round_up(ceil_div(rows, group.count()), Rows)};
  const i64 end = shares.first(group.index()) + shares.size(group.index());
  i32 due[kLookAhead + 2 * Rows];
  int count = 0;
  for (i64 first = shares.first(group.index()); first < end; first += kLookAhead) {
    count = collect(DueRows{first, min(first + kLookAhead, end), due, count});
    if (count == 0) continue;
    std::fill_n(due + count, Rows, due[count - 1]);
    // Take whole panels, and carry the remaining rows over to the next round.
    const int fewest = first + kLookAhead >= end ? 1 : Rows;
    int done = 0;
    for (; count - done >= fewest; done += Rows) process(due + done, count - done);
    count = max(count - done, 0);
    std::memmove(due, due + done, count * sizeof(i32));
  }
}

struct SearchTally {
  i64 searched = 0;
  i64 crowded = 0;
  i64 measured = 0;  // Candidates, of the rows that had several but were not crowded.

  SearchTally operator+(const SearchTally& other) const {
    return {searched + other.searched, crowded + other.crowded, measured + other.measured};
  }
};

template <class T>
struct SearchArguments {
  kmeans::Pass<T> pass;
  kmeans::Frame<T> frame;
  kmeans::HamerlyBounds<T> hamerly;
  View<i32> nonfinite_flag = {};   // See Job::nonfinite_flag.
  View<SearchTally> tallies = {};  // One for each group. Without them no row is crowded.
  // If present, the launch settles crowded rows itself. They belong to `frame`.
  kmeans::CentreNotes<T> notes = {};
  bool has_whole_centres = false;    // Whether their coordinates are all whole numbers.
  bool has_sparse_centres = false;   // Whether they seem so. There are then notes.
  ExactScores<T> exact_scores = {};  // About the origin that the notes have.
  // A launch may be for those rows alone that an earlier one left, or that lie in one region.
  bool takes_only_crowded = false;
  View<const u8> regions = {};
  int region = 0;

  SearchArguments slice(i64 first, i64 count) const {
    SearchArguments part = *this;
    part.pass = pass.slice(first, count);
    part.hamerly.gaps = hamerly.gaps.slice(first, count);
    if (!regions.empty()) part.regions = regions.slice(first, count);
    return part;
  }
};

// S is the type of the scores.
template <class T, class S = T>
struct FilterAndAssign : SearchArguments<T> {
  using Base = SearchArguments<T>;
  using Base::frame, Base::hamerly, Base::nonfinite_flag, Base::notes, Base::pass, Base::tallies;

  static constexpr int kVectors = ScorerShape<S>::kVectors;
  static constexpr int kRows = ScorerShape<S>::kRows;
  static constexpr int kCentres = ScorerShape<S>::kCentres;
  static constexpr int kMostClusters = 1 << 23;  // Keeps centres' indices exact in S.

  Filter<S> filter;

  // For the panel, the minima and the survivors' masks. A SumsUpdater needs more.
  static constexpr i64 scratch_bytes(i64 columns, i64 clusters) {
    return Panel<T, S>::scratch_bytes(columns) +
           (Panel<T, S>::minima_size(clusters) + Survivors<S>::masks_size(clusters)) *
               i64{sizeof(S)};
  }

  SMALT_OUTLINED void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    State state{{group, filter, frame, pass.centres.columns},
                group.scratch<S>(Panel<T, S>::minima_size(filter.count)).data(),
                group.scratch<Mask>(Survivors<S>::masks_size(filter.count)).data(),
                {group, pass}};
    const auto collect = [&](DueRows rows) { return collect_due(rows, state); };
    for_each_panel<kRows>(group, pass.data.rows.rows, collect, [&](const i32* rows, int count) {
      state.panel.find_minima(pass.data.rows, rows, count, state.minima);
      decide({rows, rows + min(count, kRows)}, state);
    });
    state.writer.finish();
    if (!tallies.empty()) tallies[group.index()] = state.tally;
  }

 private:
  using Mask = typename Survivors<S>::Mask;

  static constexpr int kUndecided = -2;  // No row has it, not even one in no cluster.
  static constexpr T kCrowdedGap = -std::numeric_limits<T>::infinity();  // Marks such a row.

  // Of one group.
  struct State {
    Panel<T, S> panel;
    S* minima;
    Mask* masks;
    VectorLabelWriter<T> writer;
    Repeats repeats = Repeats();
    SearchTally tally = {};
    int spared = 0;
  };

  struct alignas(kVectorBytes) PanelResults {
    S best[kRows];
    S second[kRows];  // No centre that is not a candidate scores less.
    S norm[kRows];
    S residual[kRows];
    S limit[kRows];
    S gap[kRows];
    i32 label[kRows];  // kUndecided where several centres survive.
  };

  bool is_direct() const { return filter.scoring == Scoring::direct; }

  // With more candidates than this, nearest() would take longer than a second search.
  i64 most_candidates() const {
    constexpr i64 kFewest = kCentres;
    constexpr i64 kSlowdown = 6;   // Of a distance, against a score.
    constexpr i64 kOverhead = 64;  // Of a distance, in columns.
    const i64 columns = pass.centres.columns;
    if (!notes.squares.empty()) return 1;
    if (is_direct()) return kFewest;
    return max(kFewest, pass.centres.count * columns / (kSlowdown * (columns + kOverhead)));
  }

  // A direct search settles its first few crowded rows itself, which takes less than the notes do.
  bool spares_notes(State& state) const {
    constexpr int kMostSpared = 16;
    if (!is_direct() || !notes.squares.empty() || state.spared == kMostSpared) return false;
    ++state.spared;
    return true;
  }

  // Updates the gaps of the rows that this launch is for.
  SMALT_OUTLINED int collect_due(DueRows rows, State& state) const {
    const kmeans::HamerlyBounds<T> local = hamerly;
    const View<const i32> labels = pass.labels;
    const auto is_used_up = [&](i64 row) {
      const T gap = local.after_pass(local.gaps[row], labels[row]);
      local.gaps[row] = gap;
      return !(gap > 0);
    };
    const bool tries_all =
        this->has_sparse_centres && most_unscored_columns(has_exact_scores()) > 0;
    if (this->regions.empty() && !this->takes_only_crowded && !tries_all)
      return rows.append(is_used_up);
    return rows.append([&](i64 row) {
      if (!this->regions.empty() && this->regions[row] != this->region) return false;
      if (!this->takes_only_crowded)
        return is_used_up(row) && !(tries_all && settles_without_scores(row, state));
      return local.gaps[row] == kCrowdedGap && !settles_without_scores(row, state);
    });
  }

  bool has_exact_scores() const { return !this->exact_scores.empty(); }

  // How many columns a sparse row may have, for settles_without_scores().
  int most_unscored_columns(bool in_integers) const {
    const int columns = pass.centres.columns;
    const int most = kmeans::SparseRow<T>::most_columns(columns);
    if (this->takes_only_crowded) return ceil_div(most, 4);
    // In cycles for a centre. Scores also need the row packed, at about a cycle for each column.
    // Without them n columns take about 3n in integers, and leave no ties. Else they take about
    // (n + 2)^2, as the more they are, the more a centre shares.
    constexpr int kProductsPerCycle = 3 * kLanes<float>;
    const int scoring = columns / kProductsPerCycle + columns / pass.centres.count;
    return min(most,
               in_integers ? scoring / 3 : static_cast<int>(sqrt(static_cast<float>(scoring))) - 2);
  }

  // A very sparse row is measured from every centre sooner than it is scored again.
  SMALT_OUTLINED bool settles_without_scores(i64 row, State& state) const {
    const T* const origin = frame.origin.data();
    SparseColumns<T> sparse;
    if (notes.squares.empty() ||
        !sparse.find(pass.data.rows, row, origin, most_unscored_columns(has_exact_scores())))
      return false;
    const kmeans::Distinct<kmeans::EveryCentre> centres{{}, notes.duplicates};
    const auto search = [&] {
      const int label = this->exact_scores.nearest(sparse, pass.centres, kmeans::EveryCentre{});
      if (label >= 0 || sparse.count() > most_unscored_columns(false)) return label;
      return sparse.nearest(pass, frame, notes.squares, row, centres);
    };
    // With few centres, comparing the row with an earlier copy takes longer than the search.
    const int label = 8 * pass.centres.count < pass.centres.columns
                          ? search()
                          : state.repeats.label(pass.data.rows, row, sparse.hash(), search);
    if (label < 0) return false;
    hamerly.gaps[row] = 0;
    state.writer.assign(row, label);
    ++state.tally.crowded;
    return true;
  }

  // For a row that ties with many centres.
  SMALT_OUTLINED int break_ties(i64 row, const Survivors<S>& survivors, Repeats& repeats) const {
    const Matrix& rows = pass.data.rows;
    const kmeans::Distinct<Survivors<S>> distinct{survivors, notes.duplicates};
    const auto measure = [&] {
      return kmeans::nearest<kmeans::Solo>(pass.data, row, pass.centres, distinct);
    };
    SparseColumns<T> sparse;
    const int most = kmeans::SparseRow<T>::most_columns(pass.data.columns());
    if (!sparse.find(rows, row, frame.origin.data(), most))
      return repeats.label(rows, row, measure);
    return repeats.label(rows, row, sparse.hash(), [&] {
      const int label = sparse.nearest(pass, frame, notes.squares, row, distinct);
      return label >= 0 ? label : measure();
    });
  }

  SMALT_OUTLINED void decide(std::span<const i32> rows, State& state) const {
    PanelResults results;
    std::copy_n(state.panel.norms(), kRows, results.norm);
    std::copy_n(state.panel.residuals(), kRows, results.residual);
    // The epilogue, in vectors: thresholds, sole survivors and new gaps.
    find_limits(state.minima, results);
    pick_labels(state.minima, results);
    state.tally.searched += std::ssize(rows);

    // Store the gaps, and pick out the rows whose label is new or undecided.
    T* const gaps = hamerly.gaps.data();
    i32* const labels = pass.labels.data();
    int pending[kRows];
    int pending_count = 0;
    const bool only_labels = state.writer.needs_only_labels();
    const T unit = is_direct() ? frame.scale : 1;
    for (int lane = 0; lane < std::ssize(rows); ++lane) {
      const i32 row = rows[lane];
      const i32 label = results.label[lane];
      gaps[row] = results.gap[lane] * unit;
      if (only_labels && label != kUndecided) labels[row] = label;
      pending[pending_count] = lane;
      pending_count += label != labels[row] ? 1 : 0;
    }

    // Resolve those exactly, and update the sums.
    bool has_masks = false;
    for (const int lane : std::span(pending, pending_count)) {
      const i32 row = rows[lane];
      // A row that is not finite rules out no centre, so it always comes here.
      if (!nonfinite_flag.empty() && !is_finite((is_direct() ? results.best : results.norm)[lane]))
        std::atomic_ref<i32>{nonfinite_flag[0]}.store(1);
      if (results.label[lane] != kUndecided) {
        state.writer.assign(row, results.label[lane]);
        continue;
      }
      if (!std::exchange(has_masks, true))
        Survivors<S>::find_masks(state.minima, filter.runs(), results.limit, state.masks);
      const Survivors<S> survivors{state.masks + lane, filter.runs()};
      int label = break_whole_ties(row, survivors, results, lane);
      if (label < 0 && has_exact_scores()) label = break_sparse_ties(row, survivors);
      if (label >= 0) {
        state.writer.assign(row, label);
        continue;
      }
      if (const i64 size = survivors.size();
          tallies.empty() || size <= most_candidates() || spares_notes(state)) {
        state.tally.measured += size;
        state.writer.assign(row, resolve(row, survivors, results, lane));
        continue;
      }
      ++state.tally.crowded;
      if (notes.squares.empty()) {
        gaps[row] = kCrowdedGap;
      } else {
        state.writer.assign(row, break_ties(row, survivors, state.repeats));
      }
    }
  }

  // Between points of whole numbers, as in codes and counts, squared distances that do not tie
  // differ by one at least. So the first candidate that is within one of a lower bound on them all
  // is the label, and those that tie with it need no measuring. If the bound is too loose for that,
  // a few candidates are all measured, which is exact. Returns -1 if neither way finds the label.
  SMALT_INLINE int break_whole_ties(i32 row, const Survivors<S>& survivors,
                                    const PanelResults& results, int lane) const {
    if (!this->has_whole_centres || !are_whole<T>(pass.data.rows, row)) return -1;
    const auto gap_beyond = [&](S upper) {
      return filter.gap_beyond(upper, results.best[lane], results.norm[lane],
                               results.residual[lane]);
    };
    // A gap falls a little faster than `upper` grows, so two steps stay short of where it is zero.
    const S guess = gap_beyond(0);
    const T lower = (guess > 0 ? guess + gap_beyond(guess) : 0) / (is_direct() ? 1 : frame.scale);
    // Below this power of two, every step of distance() is exact.
    const T exact = kmeans::power_of_two<T>(kmeans::Real<T>::kFractionBits);
    const T ceiling = min(lower * lower + 1, exact);
    const kmeans::Data<T> data{pass.data.rows, {}, 1, 1};
    const int first = survivors.find_in_first_run(pass.centres.count, [&](int centre) {
      return kmeans::distance<kmeans::Solo>(data, row, pass.centres[centre]) < ceiling;
    });
    if (first >= 0 || !(ceiling < exact) || survivors.size() > kCentres) return first;
    const auto found = kmeans::two_nearest<kmeans::Solo>(data, row, pass.centres, survivors);
    return found.best < exact ? found.label : -1;
  }

  SMALT_OUTLINED int break_sparse_ties(i32 row, const Survivors<S>& survivors) const {
    SparseColumns<T> sparse;
    const ExactScores<T>& exact = this->exact_scores;
    if (!sparse.find(pass.data.rows, row, exact.origin(), kmeans::SparseRow<T>::kMostColumns))
      return -1;
    return exact.nearest(sparse, pass.centres, survivors);
  }

  // Does what nearest() does. The distances that it measures give the row a gap too.
  SMALT_OUTLINED int resolve(i32 row, const Survivors<S>& survivors, const PanelResults& results,
                             int lane) const {
    const kmeans::Data<T> data{pass.data.rows, {}, is_direct() ? pass.data.scale : frame.scale, 1};
    const auto found = kmeans::two_nearest<kmeans::Solo>(data, row, pass.centres, survivors);
    if (!found.is_decisive())
      return kmeans::nearest_of_close<kmeans::Solo>(data, row, pass.centres, survivors, found.best);
    if (is_direct()) return found.label;
    const T floor = filter.bound.distance_floor;
    const T upper = sqrt(found.best) * (1 + kmeans::kDistanceError<T>)+floor;
    const T lower = sqrt(found.second) * (1 - kmeans::kDistanceError<T>)-floor;
    const T beyond = filter.gap_beyond(static_cast<S>(upper), results.second[lane],
                                       results.norm[lane], results.residual[lane]);
    hamerly.gaps[row] = beyond > 0 ? min(lower - upper, beyond) : 0;
    return found.label;
  }

  SMALT_INLINE void find_limits(const S* minima, PanelResults& results) const {
    for (int lane = 0; lane < kRows; lane += kLanes<S>) {
      Vector<S> best = load(minima + lane);
      for (int slot = 1; slot < kCentres; ++slot)
        best = vector_min(best, load(minima + slot * kRows + lane));
      store<S>(results.best + lane, best);
    }
    filter.with_known_bound([&](const Filter<S>& local) __attribute__((always_inline)) {
      for (int lane = 0; lane < kRows; ++lane) {
        results.limit[lane] =
            local.threshold(results.best[lane], results.norm[lane], results.residual[lane]);
      }
    });
  }

  // For each row, finds the index of the only one of `count` minima that is within its limit, or a
  // negative number if there is not exactly one. Also lowers `seconds` to the least minimum beyond
  // the limit. Each survivor adds the tag count + index to a sum, which is therefore at least
  // `count`, and below twice that, only if there was just one.
  static SMALT_INLINE void find_sole_survivor(const S* minima, int count, const S* limits,
                                              S* survivors, S* seconds) {
    const Vector<S> base = broadcast(static_cast<S>(count));
    Vector<S> tag_sums[kVectors];
    Vector<S> least[kVectors];
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      tag_sums[v] = Vector<S>{};
      least[v] = load(seconds + v * kLanes<S>);
    }
    Vector<S> tag = base;
    for (int index = 0; index < count; ++index, tag += 1) {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, minima += kLanes<S>) {
        // Masks are cheaper than blends. One makes a survivor NaN, which vector_min ignores.
        const auto survives = ~(load(minima) > load(limits + v * kLanes<S>));
        using Mask = decltype(~survives);
        tag_sums[v] += bit_cast<Vector<S>>(bit_cast<Mask>(tag) & survives);
        least[v] =
            vector_min(least[v], bit_cast<Vector<S>>(bit_cast<Mask>(load(minima)) | survives));
      }
    }
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store<S>(survivors + v * kLanes<S>, tag_sums[v] < 2 * base ? tag_sums[v] - base : -base);
      store<S>(seconds + v * kLanes<S>, least[v]);
    }
  }

  // A row with one surviving slot and one surviving run has its label, and gets a new Hamerly gap.
  SMALT_INLINE void pick_labels(const S* minima, PanelResults& results) const {
    alignas(kVectorBytes) S slot[kRows];
    alignas(kVectorBytes) S run[kRows];
    S* const second = results.second;
    std::fill_n(second, kRows, filter.bound.range * filter.bound.range);
    find_sole_survivor(minima, kCentres, results.limit, slot, second);
    find_sole_survivor(minima + kCentres * kRows, filter.runs(), results.limit, run, second);
    filter.with_known_bound([&](const Filter<S>& local) __attribute__((always_inline)) {
      for (int lane = 0; lane < kRows; ++lane) {
        const bool alone = min(slot[lane], run[lane]) >= 0;
        const S gap = local.hamerly_gap(results.best[lane], second[lane], results.norm[lane],
                                        results.residual[lane]);
        results.label[lane] =
            static_cast<i32>(alone ? run[lane] * kCentres + slot[lane] : kUndecided);
        results.gap[lane] = alone ? gap : 0;
      }
    });
  }
};

}  // namespace smalt::cpu
