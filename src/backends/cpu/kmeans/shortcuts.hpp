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
  i64 differences = 0;
  for (int column = 0; column < centres.columns && 8 * differences < centres.columns; ++column)
    differences += first[column] != last[column] ? 1 : 0;
  return differences > 0 && 8 * differences < centres.columns;
}

}  // namespace smalt::cpu
