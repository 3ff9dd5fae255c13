// Finds the kinds of row whose ties have a shortcut.
#pragma once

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

// Judges by the first and the last centre. A row may tie with all those that it shares no column
// with.
template <class T>
SMALT_OUTLINED bool seem_sparse(const kmeans::Centres<T>& centres) {
  const T* const first = centres[0].coordinates.data();
  const T* const last = centres[centres.count - 1].coordinates.data();
  int differences = 0;
  for (int column = 0; column < centres.columns; ++column)
    differences += first[column] != last[column] ? 1 : 0;
  return differences > 0 && 8 * differences < centres.columns;
}

// The label of a row that leaves the frame's origin in `most` columns at most, which must suit a
// SparseRow. It is -1 for any other row, and where the shortcut is not accurate enough.
template <class T, class Candidates>
SMALT_OUTLINED int nearest_if_sparse(const kmeans::Pass<T>& pass, const kmeans::Frame<T>& frame,
                                     View<const kmeans::FramedSquare<T>> squares, i64 row,
                                     const Candidates& candidates, int most) {
  using Sparse = kmeans::SparseRow<T>;
  constexpr int kPiece = 16;
  i32 columns[Sparse::kMostColumns + kPiece];
  int count = 0;
  for (int first = 0; first < pass.data.columns(); first += kPiece) {
    const int width = min(kPiece, pass.data.columns() - first);
    T buffer[kPiece];
    const T* const values = kmeans::row_values(pass.data.rows, row, first, width, buffer);
    const T* const origin = &frame.origin[first];
    if (width == kPiece) {
      typename kmeans::Real<T>::Bits unequal = 0;
      SMALT_VECTORISE
      for (int i = 0; i < kPiece; ++i) unequal |= kmeans::magnitude_bits(values[i] - origin[i]);
      if (unequal == 0) continue;
    }
    SMALT_VECTORISE
    for (int i = 0; i < width; ++i) {
      columns[count] = first + i;
      count += values[i] != origin[i] ? 1 : 0;
    }
    if (count > most) return -1;
  }
  const Sparse sparse{pass, frame, row, {columns, count}};
  const auto best = sparse.best_of(candidates, squares);
  return sparse.is_settled_by(best) ? best.label : -1;
}

}  // namespace smalt::cpu
