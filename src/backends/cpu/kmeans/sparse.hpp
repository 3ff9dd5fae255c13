// Labels for rows that leave an origin in few columns, and so tie with many centres.
#pragma once

#include <bit>

#include "backends/cpu/kmeans/repeats.hpp"
#include "backends/cpu/simd/vector.hpp"
#include "kernels/kmeans/ties.hpp"

namespace smalt::cpu {

// The few columns in which a row leaves an origin.
template <class T>
class SparseColumns {
 public:
  // Returns whether there are `most` at most, which must not exceed SparseRow::kMostColumns.
  SMALT_OUTLINED bool find(const Matrix& rows, i64 row, const T* origin, int most) {
    using Mask = typename kmeans::Real<T>::Bits;
    constexpr int kMaskBits = 8 * sizeof(Mask);
    constexpr i64 kPiece = kMaskBits * kLanes<T>;
    count_ = 0;
    hash_ = {};
    for (i64 first = 0; first < rows.columns; first += kPiece) {
      const i64 width = min(kPiece, rows.columns - first);
      T buffer[kPiece];
      const T* const values = kmeans::row_values(rows, row, first, width, buffer);
      const auto add = [&](i64 at) {
        columns_[count_] = static_cast<i32>(first + at);
        values_[count_] = values[at];
        hash_.add(bit_cast<Mask>(values[at]) + columns_[count_]);
        return ++count_ <= most;
      };
      // A lane has a bit for each vector, so that only a column that differs costs a branch.
      Vector<Mask> masks{};
      Vector<Mask> bit = broadcast(Mask{1});
      i64 at = 0;
      for (; at + kLanes<T> <= width; at += kLanes<T>, bit += bit)
        masks |= load(values + at) != load(origin + first + at) ? bit : Vector<Mask>{};
      for (int word = 0; word < kLanes<u64>; ++word) {
        for (u64 left = bit_cast<Vector<u64>>(masks)[word]; left != 0; left &= left - 1) {
          const int place = 64 * word + std::countr_zero(left);
          if (!add(place % kMaskBits * kLanes<T> + place / kMaskBits)) return false;
        }
      }
      for (; at < width; ++at) {
        if (values[at] != origin[first + at] && !add(at)) return false;
      }
    }
    return true;
  }

  // Of the row.
  Hash hash() const { return hash_; }
  int count() const { return count_; }
  i32 column(int i) const { return columns_[i]; }
  T value(int i) const { return values_[i]; }

  // The row's label, if the origin is the frame's, or -1 where double words are not accurate
  // enough.
  template <class Candidates>
  SMALT_OUTLINED int nearest(const kmeans::Pass<T>& pass, const kmeans::Frame<T>& frame,
                             View<const kmeans::FramedSquare<T>> squares, i64 row,
                             const Candidates& candidates) const {
    const kmeans::SparseRow<T> sparse{pass, frame, row, {columns_, count_}};
    const auto best = sparse.best_of(candidates, squares);
    return sparse.is_settled_by(best) ? best.label : -1;
  }

 private:
  static constexpr int kRoom = kmeans::SparseRow<T>::kMostColumns + 1;

  i32 columns_[kRoom];
  T values_[kRoom];
  int count_;
  Hash hash_;
};

// Scores |c|^2 - 2 x.c of sparse rows and sparse centres, in integers. They are exact, so a tie
// needs no second look. The values must be multiples of one unit, 2^-58 of the longest centre or
// so, as nearly all are in float32, and those of similar sizes in float64.
template <class T>
class ExactScores {
 public:
  __extension__ using Score = __int128;

  ExactScores() = default;

  // Fills `norms`, unless the centres do not suit. For most data the first shows that.
  SMALT_OUTLINED ExactScores(const kmeans::Centres<T>& centres, const T* origin, View<Score> norms)
      : origin_(origin) {
    const Matrix points = Matrix::row_major(centres.values.data(), centres.count, centres.columns);
    const int most = min(centres.columns / 2, kMostColumns);
    SparseColumns<T> sparse;
    Extent all;
    for (int centre = 0; centre < centres.count; ++centre) {
      if (!sparse.find(points, centre, origin, most)) return;
      const Extent own = extent_of(sparse);
      all = {max(all.square, own.square), min(all.bottom, own.bottom)};
    }
    unit_ = kmeans::leading_exponent(all.square) / 2 + 1 - kCentreBits;
    if (abs(unit_) > kFarthestUnit || !holds(all)) return;
    for (int centre = 0; centre < centres.count; ++centre) {
      sparse.find(points, centre, origin, most);
      norms[centre] = 0;
      for (int i = 0; i < sparse.count(); ++i) {
        const i64 offset = whole(sparse.value(i)) - whole(origin[sparse.column(i)]);
        norms[centre] += Score{offset} * offset;
      }
    }
    norms_ = norms;
  }

  bool empty() const { return norms_.empty(); }
  const T* origin() const { return origin_; }

  // The label of a row, given about origin(), or -1 if it does not suit.
  template <class Candidates>
  SMALT_OUTLINED int nearest(const SparseColumns<T>& row, const kmeans::Centres<T>& centres,
                             const Candidates& ascending) const {
    if (empty() || !holds(extent_of(row))) return -1;
    const double scale = kmeans::power_of_two<double>(-unit_);
    i64 factors[kMostColumns];
    for (int i = 0; i < row.count(); ++i)
      factors[i] = 2 * (whole(origin_[row.column(i)]) - whole(row.value(i)));
    int label = -1;
    Score best = 0;
    ascending.for_each(centres.count, [&](int centre) __attribute__((always_inline)) {
      const T* const point = centres[centre].coordinates.data();
      // A score's term in the origin alone is the same for every centre, and is left out.
      Score score = norms_[centre];
      for (int i = 0; i < row.count(); ++i)
        score += Score{factors[i]} * static_cast<i64>(point[row.column(i)] * scale);
      if (label >= 0 && score >= best) return;
      label = centre;
      best = score;
    });
    return label;
  }

 private:
  static constexpr int kMostColumns = kmeans::SparseRow<T>::kMostColumns;
  // Of a length in units. With these no factor overflows, nor any score.
  static constexpr int kCentreBits = 58;
  static constexpr int kRowBits = 61;
  static constexpr int kFarthestUnit = 400;  // Keeps the squares within double's range.

  // Of a point and the origin, in the columns where they differ.
  struct Extent {
    double square = 0;           // Of the length of |point| + |origin|.
    int bottom = kFarthestUnit;  // The exponent of the lowest bit.
  };

  SMALT_INLINE Extent extent_of(const SparseColumns<T>& point) const {
    Extent found;
    for (int i = 0; i < point.count(); ++i) {
      const T from = origin_[point.column(i)];
      const double size = double{abs(point.value(i))} + abs(from);
      found.square += size * size;
      found.bottom = min(found.bottom, min(kmeans::lowest_exponent(point.value(i)),
                                           kmeans::lowest_exponent(from)));
    }
    return found;
  }

  SMALT_INLINE bool holds(Extent extent) const {
    return extent.bottom >= unit_ &&
           extent.square < kmeans::power_of_two<double>(2 * (unit_ + kRowBits));
  }

  SMALT_INLINE i64 whole(T value) const {
    return static_cast<i64>(value * kmeans::power_of_two<double>(-unit_));
  }

  const T* origin_ = nullptr;
  View<const Score> norms_;
  int unit_ = 0;
};

}  // namespace smalt::cpu
