// Two shortcuts for rows that tie with many centres, where no filter can help.
//
// - Of identical centres only the first can be a label, so the others need no measuring.
// - A sparse row, as of one-hot codes or word counts, is about equally far from every centre that
//   shares no column with it. Its precise distance follows from the centre's own precise norm and
//   the few columns in which the row leaves the frame's origin.
#pragma once

#include "kernels/kmeans/filter.hpp"

namespace smalt::kmeans {

// A squared length. The residue holds the bits that the double-word number may have lost, so two
// that are close can nearly always be compared without their points.
template <class T>
struct FramedSquare {
  Wide<T> value{};  // In the frame.
  Residue residue;  // In the caller's units.

  // (a - origin) * (b - origin)
  static SMALT_INLINE FramedSquare of(T a, T b, T origin, T scale) {
    const Residue from = Residue::of(origin);
    return {Wide<T>::sum(a, -origin).scaled(scale) * Wide<T>::sum(b, -origin).scaled(scale),
            (Residue::of(a) - from) * (Residue::of(b) - from)};
  }
  SMALT_INLINE FramedSquare operator+(const FramedSquare& other) const {
    return {value + other.value, residue + other.residue};
  }
  SMALT_INLINE FramedSquare minus_twice(const FramedSquare& other) const {
    return {value + other.value.scaled(-2),
            residue - Residue{other.residue.bits, other.residue.exponent + 1}};
  }
};

template <class T>
struct CentreNotes {
  View<FramedSquare<T>> squares;  // Each centre's squared norm.
  View<u32> duplicates;           // Nonzero only for centres that equal an earlier one.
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
        const Summary own = summarise(points, centre);
        if (Team::rank() == 0) notes.squares[centre] = own.square;
        enter(group, points, static_cast<u32>(centre), own.hash);
      }
    }
  }

 private:
  static constexpr int kMostProbes = 32;  // A duplicate that is missed only costs time.

  struct Summary {
    FramedSquare<T> square;
    u32 hash;
  };

  static SMALT_INLINE PointAt<T> point_of(const Matrix& points, i64 centre) {
    return {points.values<const T>().slice(points.offset(centre, 0), points.columns)};
  }

  // Only the columns that leave the origin count, so a CPU passes over most of a sparse centre.
  SMALT_OUTLINED Summary summarise(const Matrix& points, i64 centre) const {
    T highs[kVectorWidth] = {};
    T lows[kVectorWidth] = {};
    u64 bits[kVectorWidth] = {};
    i64 exponents[kVectorWidth];
    for (i64& exponent : exponents) exponent = Residue::kExponentOfZero;
    u32 hashes[kVectorWidth] = {};
    const T scale = frame.scale;
    const auto add = [&](int lane, T /*again*/, T value, T origin, int column) {
      const FramedSquare<T> sum =
          FramedSquare<T>{{highs[lane], lows[lane]}, {bits[lane], exponents[lane]}} +
          FramedSquare<T>::of(value, value, origin, scale);
      highs[lane] = sum.value.high;
      lows[lane] = sum.value.low;
      bits[lane] = sum.residue.bits;
      exponents[lane] = sum.residue.exponent;
      hashes[lane] += hash_of(value, column);
    };
    for_each_difference<Team>(points, centre, point_of(points, centre), {frame.origin}, add);
    Summary own{{sum_of_lanes(highs, lows, points.columns), {}}, 0};
    for (int lane = 0; lane < kVectorWidth; ++lane) {
      own.square.residue = own.square.residue + Residue{bits[lane], exponents[lane]};
      own.hash += hashes[lane];
    }
    return {team_sum<Team>(own.square), team_sum<Team>(own.hash)};
  }

  // Of two equal centres that meet in an entry, the earlier stays and the later is marked.
  SMALT_INLINE void enter(const Group& group, const Matrix& points, u32 centre, u32 hash) const {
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

  static SMALT_INLINE u32 hash_of(T value, int column) {
    constexpr u32 kGoldenRatio = 0x9e3779b1U;
    // Adding zero gives both zeros the same bits.
    const auto bits = bit_cast<typename Real<T>::Bits>(value + 0);
    u32 mixed = static_cast<u32>(bits ^ bits >> 16 >> 16) + kGoldenRatio * column;
    mixed = (mixed ^ mixed >> 16) * kGoldenRatio;
    mixed = (mixed ^ mixed >> 15) * kGoldenRatio;
    return mixed ^ mixed >> 16;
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

  // A centre and its squared distance. The default loses to any.
  struct Match {
    FramedSquare<T> square;
    int label = -1;
  };

  const Pass<T>& pass;
  const Frame<T>& frame;
  i64 row;
  View<const i32> columns;  // All those in which it differs.

  // How many such columns a row may have, and still be quicker to measure this way.
  static constexpr int most_columns(int width) { return min(width / 8, kMostColumns); }

  // With nearest()'s rule. One member does this alone.
  SMALT_INLINE Match nearer(const Match& a, const Match& b) const {
    if (a.label < 0 || b.label < 0) return a.label < 0 ? b : a;
    int sign = compare_precisely<T>({a.square.value, 0}, {b.square.value, 0}, pass.data.columns());
    if (sign == 0) {
      const Residue difference = a.square.residue - b.square.residue;
      sign = decides(difference, max(a.square.value.high, b.square.value.high))
                 ? difference.sign()
                 : compare_exactly<Solo>(pass.data.rows, row, pass.centres[a.label],
                                         pass.centres[b.label]);
    }
    return sign < 0 || (sign == 0 && a.label < b.label) ? a : b;
  }

  // One member does this alone too.
  template <class Candidates>
  SMALT_INLINE Match best_of(const Candidates& candidates,
                             View<const FramedSquare<T>> squares) const {
    const FramedSquare<T> own = square_norm();
    Match best;
    Apart apart;
    candidates.for_each(pass.centres.count, [&](int centre) {
      const FramedSquare<T> norm = squares[centre];
      bool shares = false;
      for (i64 i = 0; i < columns.size(); ++i)
        shares |= pass.centres[centre](columns[i]) != frame.origin[columns[i]];
      if (!shares) {
        if (apart.outranks(norm, centre)) return;
        if (is_ordinary(norm.value.high) || norm.value.high == 0) apart = apart_at(norm, centre);
      }
      // |x - c|^2 = |x|^2 + |c|^2 - 2 x.c
      FramedSquare<T> square = own + norm;
      for (i64 i = 0; i < columns.size(); ++i) {
        const int column = columns[i];
        const T coordinate = pass.centres[centre](column);
        const T origin = frame.origin[column];
        if (coordinate == origin) continue;
        square =
            square.minus_twice(FramedSquare<T>::of(value(column), coordinate, origin, frame.scale));
      }
      if (is_finite(square.value.high)) best = nearer(best, {square, centre});
    });
    return best;
  }

  // Whether the best of all rivals is the row's label. The sum above cancels little if the
  // row's norm is at most twice its distance, since no centre's norm then exceeds three times its
  // own distance. And a centre that was left out for overflow is no rival of so small a distance.
  SMALT_INLINE bool is_settled_by(const Match& best) const {
    return best.label >= 0 && square_norm().value.high <= 4 * best.square.value.high &&
           is_ordinary(best.square.value.high);
  }

 private:
  // A centre that shares no column with the row. Such centres are in the order of their norms.
  struct Apart {
    FramedSquare<T> norm;
    Wide<T> limit{infinity<T>(), 0};  // A norm above this is truly greater.
    int label = 0;
    bool shows_ties = false;  // Whether the same bits mean exactly the same norm.

    SMALT_INLINE bool outranks(const FramedSquare<T>& other, int centre) const {
      return limit < other.value ||
             (shows_ties && label < centre && other.value.high == norm.value.high &&
              other.value.low == norm.value.low && other.residue.bits == norm.residue.bits &&
              other.residue.exponent == norm.residue.exponent);
    }
  };

  SMALT_INLINE Apart apart_at(const FramedSquare<T>& norm, int centre) const {
    const T margin = precise_margin<T>(pass.data.columns()) * max(norm.value.high, kLeastOrdinary);
    return {norm, norm.value + Wide<T>{margin, 0}, centre, decides(norm.residue, norm.value.high)};
  }

  // So far within T's range that no sum has lost anything that matters to underflow or overflow.
  static constexpr T kLeastOrdinary = 0x1p-40F;
  static SMALT_INLINE bool is_ordinary(T square) {
    return square > kLeastOrdinary && square < 1 / kLeastOrdinary;
  }

  // Whether its residue gives the sign of the difference between two squares that are both within
  // precise_margin() of this one.
  SMALT_INLINE bool decides(Residue difference, T square) const {
    const T bound = 4 * precise_margin<T>(pass.data.columns()) * max(square, kLeastOrdinary);
    return difference.determines(leading_exponent(bound) + 1 - 2 * leading_exponent(frame.scale));
  }

  SMALT_INLINE T value(int column) const { return element<T>(pass.data.rows, row, column); }

  SMALT_INLINE FramedSquare<T> square_norm() const {
    FramedSquare<T> square;
    for (i64 i = 0; i < columns.size(); ++i) {
      const T own = value(columns[i]);
      square = square + FramedSquare<T>::of(own, own, frame.origin[columns[i]], frame.scale);
    }
    return square;
  }
};

}  // namespace smalt::kmeans
