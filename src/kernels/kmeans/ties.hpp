// Two shortcuts for rows that tie with many centres, where no filter can help.
//
// - Of identical centres only the first can be a label, so the others need no measuring.
// - A sparse row, as of one-hot codes or word counts, is about equally far from every centre that
//   shares no column with it. Its precise distance follows from the centre's own precise norm and
//   the few columns in which the row leaves the frame's origin.
#pragma once

#include "kernels/kmeans/filter.hpp"

namespace smalt::kmeans {

template <class T>
struct CentreNotes {
  View<Wide<T>> squares;  // Each centre's squared norm in the frame.
  View<u32> duplicates;   // Nonzero only for centres that equal an earlier one.
};

// Fills CentreNotes. A team takes a centre, and looks it up in a hash table of those seen so far.
template <class T, class Team = Solo>
struct DescribeCentres {
  static constexpr const char* kHeader = "kernels/kmeans/ties.hpp";

  View<const i32> progress;
  Matrix centres;  // Of T, row-major.
  Frame<T> frame;
  CentreNotes<T> notes;  // With zeros for `duplicates`.
  View<u32> table;       // Zeros at first. An entry is a centre's index plus one.

  static constexpr i64 table_size(i64 clusters) { return 3 * clusters + 1; }

  void operator()(Group& group) const {
    if (!is_running(progress)) return;
    const Matrix points = as_usual<T>(centres);
    const Spans tasks{points.rows, group.size() / Team::kSize};
    for (const i64 task : group.tasks(tasks.count())) {
      for (const i64 slot : team_rows<Team>(group, tasks.size(task))) {
        const i64 centre = tasks.first(task) + slot;
        const PointAt<T> origin{frame.origin};
        const Wide<T> square = wide_distance<Team>(points, centre, origin, T{1}, frame.scale);
        if (Team::rank() == 0) notes.squares[centre] = square;
        enter(group, points, static_cast<u32>(centre));
      }
    }
  }

 private:
  static constexpr int kMostProbes = 32;  // A duplicate that is missed only costs time.

  // Of two equal centres that meet in an entry, the earlier stays and the later is marked.
  SMALT_INLINE void enter(const Group& group, const Matrix& points, u32 centre) const {
    const u32 hash = hash_of(points, centre);
    for (int probe = 0; probe < kMostProbes; ++probe) {
      const i64 at = (hash + probe) % static_cast<u32>(table.size());
      const u32 held = team_max<Team>(
          Team::rank() == 0 ? group.atomic_compare_exchange(table, at, 0U, centre + 1) : 0U);
      if (held == 0) return;
      if (!are_equal(points, centre, held - 1)) continue;
      if (Team::rank() != 0) return;
      notes.duplicates[max(group.atomic_min(table, at, centre + 1) - 1, centre)] = 1;
      return;
    }
  }

  static SMALT_INLINE u32 hash_of(const Matrix& points, i64 centre) {
    constexpr u32 kGoldenRatio = 0x9e3779b1U;
    u32 hash = 0;
    for (const int column : team_columns<Team>(static_cast<int>(points.columns))) {
      // Adding zero gives both zeros the same bits.
      const auto bits = bit_cast<typename Real<T>::Bits>(element<T>(points, centre, column) + 0);
      u32 mixed = static_cast<u32>(bits ^ bits >> 16 >> 16) + kGoldenRatio * column;
      mixed = (mixed ^ mixed >> 16) * kGoldenRatio;
      mixed = (mixed ^ mixed >> 15) * kGoldenRatio;
      hash += mixed ^ mixed >> 16;
    }
    return team_sum<Team>(hash);
  }

  static SMALT_INLINE bool are_equal(const Matrix& points, i64 one, i64 other) {
    int differ = 0;
    for (const int column : team_columns<Team>(static_cast<int>(points.columns))) {
      differ |= element<T>(points, one, column) != element<T>(points, other, column) ? 1 : 0;
    }
    return team_max<Team>(differ) == 0;
  }
};

// A set of candidates without the duplicates. It must hold every rival, as a filter's survivors do,
// so that the first of the nearest centres remains.
template <class Candidates>
struct Distinct {
  Candidates candidates;
  View<const u32> duplicates;

  template <class Visit>
  SMALT_INLINE void for_each(int count, const Visit& visit) const {
    candidates.for_each(count, [&](int centre) {
      if (duplicates[centre] == 0) visit(centre);
    });
  }
};

// A row that differs from the frame's origin in few columns.
template <class T>
struct SparseRow {
  static constexpr int kMostColumns = 64;

  // A centre and its squared distance in the frame. The default loses to any.
  struct Match {
    Wide<T> square{};
    int label = -1;

    // With nearest()'s rule for ties.
    static SMALT_INLINE Match nearer(Match a, Match b) {
      if (a.label < 0 || b.label < 0) return a.label < 0 ? b : a;
      const Match first = a.label < b.label ? a : b;
      const Match later = a.label < b.label ? b : a;
      return is_nearer<T>({later.square, 0}, {first.square, 0}) ? later : first;
    }
  };

  const Pass<T>& pass;
  const Frame<T>& frame;
  i64 row;
  View<const i32> columns;  // All those in which it differs.

  // How many such columns a row may have, and still be quicker to measure this way.
  static constexpr int most_columns(int width) { return min(width / 8, kMostColumns); }

  // One member does this alone.
  template <class Candidates>
  SMALT_INLINE Match best_of(const Candidates& candidates, View<const Wide<T>> squares) const {
    const Wide<T> own = square_norm();
    Match best;
    Match apart;  // The least norm so far among the centres that share no column with the row.
    candidates.for_each(pass.centres.count, [&](int centre) {
      bool shares = false;
      for (i64 i = 0; i < columns.size(); ++i)
        shares |= pass.centres[centre](columns[i]) != frame.origin[columns[i]];
      if (!shares) {
        if (apart.label >= 0 && apart.label < centre && !(Wide<T>(squares[centre]) < apart.square))
          return;
        if (is_finite(Wide<T>(squares[centre]).high)) apart = {squares[centre], centre};
      }
      // |x - c|^2 = |x|^2 + |c|^2 - 2 x.c
      Wide<T> square = own + squares[centre];
      for (i64 i = 0; i < columns.size(); ++i) {
        const int column = columns[i];
        const T coordinate = pass.centres[centre](column);
        if (coordinate == frame.origin[column]) continue;
        square += (framed(value(column), column) * framed(coordinate, column)).scaled(-2);
      }
      if (is_finite(square.high)) best = Match::nearer(best, {square, centre});
    });
    return best;
  }

  // Whether the best of all rivals is the row's label. The sum above cancels little if the
  // row's norm is at most twice its distance, since no centre's norm then exceeds three times its
  // own distance. And a centre that was left out for overflow is no rival of so small a distance.
  SMALT_INLINE bool is_settled_by(Match best) const {
    constexpr int kOrdinaryBits = 40;
    return best.label >= 0 && square_norm().high <= 4 * best.square.high &&
           best.square.high > power_of_two<T>(-kOrdinaryBits) &&
           best.square.high < power_of_two<T>(kOrdinaryBits);
  }

 private:
  SMALT_INLINE T value(int column) const { return element<T>(pass.data.rows, row, column); }

  // Without rounding.
  SMALT_INLINE Wide<T> framed(T coordinate, int column) const {
    return Wide<T>::sum(coordinate, -frame.origin[column]).scaled(frame.scale);
  }

  SMALT_INLINE Wide<T> square_norm() const {
    Wide<T> square{};
    for (i64 i = 0; i < columns.size(); ++i) {
      const Wide<T> own = framed(value(columns[i]), columns[i]);
      square += own * own;
    }
    return square;
  }
};

}  // namespace smalt::kmeans
