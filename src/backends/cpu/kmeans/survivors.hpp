// The centres that a row's minima do not rule out, and the exact choice among them.
#pragma once

#include <bit>

#include "backends/cpu/kmeans/scorers.hpp"
#include "kernels/kmeans/ties.hpp"

namespace smalt::cpu {

// Whether the values are all whole numbers, or infinite.
template <class T>
SMALT_OUTLINED bool are_whole(const Matrix& rows, i64 row) {
  constexpr i64 kPiece = 256;
  const T rounder = kmeans::power_of_two<T>(kmeans::Real<T>::kFractionBits);
  for (i64 first = 0; first < rows.columns; first += kPiece) {
    const i64 width = min(kPiece, rows.columns - first);
    T buffer[kPiece];
    const T* const values = kmeans::row_values(rows, row, first, width, buffer);
    typename kmeans::Real<T>::Bits fractions = 0;
    for (i64 i = 0; i < width; ++i)
      fractions |= abs(values[i]) + rounder - rounder == abs(values[i]) ? 0 : 1;
    if (fractions != 0) return false;
  }
  return true;
}

// The crossings of the slots and the runs whose minima are within the row's limit.
template <class S>
struct Survivors {
  using Mask = typename kmeans::Real<S>::Bits;

  static constexpr int kRows = ScorerShape<S>::kRows;
  static constexpr int kCentres = ScorerShape<S>::kCentres;
  static constexpr int kMaskBits = 8 * sizeof(Mask);

  const Mask* masks;  // This row's, kRows apart: one of the slots, then those of the runs.
  int runs;
  bool has_one_run = false;  // Whether to leave out all but the first that survives.

  static constexpr i64 masks_size(i64 centres) {
    return (1 + ceil_div(centres, kCentres * kMaskBits)) * kRows;
  }

  // For all the rows of a panel.
  SMALT_OUTLINED static void find_masks(const S* minima, int runs, const S* limits, Mask* masks) {
    for (int first = -kCentres, count = kCentres; first < runs;) {
      Vector<Mask> found[ScorerShape<S>::kVectors] = {};
      Vector<Mask> bit = broadcast(Mask{1});
      for (int line = 0; line < count; ++line, bit += bit) {
        SMALT_UNROLL
        for (int v = 0; v < ScorerShape<S>::kVectors; ++v, minima += kLanes<S>)
          found[v] |= load(minima) > load(limits + v * kLanes<S>) ? Vector<Mask>{} : bit;
      }
      std::memcpy(masks, found, sizeof found);
      masks += kRows;
      first += count;
      count = min(kMaskBits, runs - first);
    }
  }

  // In ascending order.
  template <class Visit>
  SMALT_INLINE void for_each(int count, const Visit& visit) const {
    for (int first = 0; first < runs; first += kMaskBits) {
      for (Mask left = run_mask(first); left != 0; left &= left - 1) {
        const int start = (first + std::countr_zero(left)) * kCentres;
        for (Mask slots = masks[0]; slots != 0; slots &= slots - 1) {
          if (const int centre = start + std::countr_zero(slots); centre < count) visit(centre);
        }
        if (has_one_run) return;
      }
    }
  }

  // Counts padding too.
  SMALT_INLINE i64 size() const {
    i64 found = 0;
    for (int first = 0; first < runs; first += kMaskBits) found += std::popcount(run_mask(first));
    return found * std::popcount(masks[0]);
  }

  // For a row that ties with many of them.
  template <class T>
  SMALT_OUTLINED int break_ties(const kmeans::Pass<T>& pass, const kmeans::Frame<T>& frame,
                                const kmeans::CentreNotes<T>& notes, i64 row) const {
    using Sparse = kmeans::SparseRow<T>;
    const kmeans::Distinct<Survivors> distinct{*this, notes.duplicates};
    const int most = Sparse::most_columns(pass.data.columns());
    constexpr int kPiece = 16;
    i32 columns[Sparse::kMostColumns + kPiece];
    int count = 0;
    for (int first = 0; first < pass.data.columns() && count <= most; first += kPiece) {
      const int width = min(kPiece, pass.data.columns() - first);
      T buffer[kPiece];
      const T* const values = kmeans::row_values(pass.data.rows, row, first, width, buffer);
      SMALT_VECTORISE
      for (int i = 0; i < width; ++i) {
        columns[count] = first + i;
        count += values[i] != frame.origin[first + i] ? 1 : 0;
      }
    }
    if (count <= most) {
      const Sparse sparse{pass, frame, row, {columns, count}};
      const auto best = sparse.best_of(distinct, notes.squares);
      if (sparse.is_settled_by(best)) return best.label;
    }
    return kmeans::nearest<kmeans::Solo>(pass.data, row, pass.centres, distinct);
  }

 private:
  SMALT_INLINE Mask run_mask(int first) const { return masks[i64{1 + first / kMaskBits} * kRows]; }
};

}  // namespace smalt::cpu
