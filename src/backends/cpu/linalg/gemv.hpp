// The product of a few rows and a large matrix, which is read once and in place.
#pragma once

#include <algorithm>

#include "backends/cpu/linalg/strips.hpp"
#include "backends/cpu/simd/vector.hpp"

namespace smalt::cpu {

class Gemv {
 public:
  static constexpr int kMostRows = 4;
  static constexpr int kMostColumns = 512;

  static bool serves(const Matrix& right) { return is_by_dots(right) || right.column_stride == 1; }

  static void multiply(const Matrix& left, const Matrix& right, Strips result) {
    const i64 step = is_by_dots(right) ? kDotDepth : kDepth;
    Sums totals;
    for (i64 row = 0; row < left.rows; ++row) std::fill_n(totals[row], right.columns, 0.F);
    for (i64 k = 0; k < left.columns; k += step) {
      alignas(kVectorBytes) Rows rows;
      const i64 depth = min(step, left.columns - k);
      load_strips(left.column_range(k, depth), Strips::row_major(rows[0], kDotDepth), left.rows);
      with_float_type(right.dtype, [&]<class T>(T) {
        const Matrix part = right.row_range(k, depth);
        is_by_dots(right) ? add_dots<T>(rows, left.rows, part, totals)
                          : add_rows<T>(rows, left.rows, part, totals);
      });
    }
    load_strips({totals, left.rows, right.columns, kMostColumns}, result, left.rows);
  }

 private:
  static constexpr int kDepth = 256;
  static constexpr int kDotDepth = 1024;
  static constexpr int kChains = 32;
  using Rows = float[kMostRows][kDotDepth];
  using Sums = float[kMostRows][kMostColumns];

  // A short one would be mostly the adding of its chains.
  static bool is_by_dots(const Matrix& right) {
    return right.row_stride == 1 && right.rows >= 4 * kChains;
  }

  template <class T>
  static float dot(const float* row, const T* column, i64 depth) {
    const i64 whole = depth / kChains * kChains;
    float sums[kChains] = {};
    for (i64 k = 0; k < whole; k += kChains) {
      for (int i = 0; i < kChains; ++i)
        sums[i] = smalt::multiply_add(row[k + i], float{column[k + i]}, sums[i]);
    }
    SMALT_UNROLL
    for (int half = kChains / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[half + i];
    }
    float total = sums[0];
    for (i64 k = whole; k < depth; ++k) total += row[k] * column[k];
    return total;
  }

  template <class T>
  static void add_dots(const Rows& rows, i64 count, const Matrix& right, Sums& totals) {
    for (i64 column = 0; column < right.columns; ++column) {
      const T* const values = static_cast<const T*>(right.data) + column * right.column_stride;
      for (i64 row = 0; row < count; ++row)
        totals[row][column] += dot(rows[row], values, right.rows);
    }
  }

  template <class T>
  static void add_rows(const Rows& rows, i64 count, const Matrix right, Sums& totals) {
    alignas(kVectorBytes) Sums sums;
    for (i64 row = 0; row < count; ++row) std::fill_n(sums[row], right.columns, 0.F);
    for (i64 k = 0; k < right.rows; ++k) {
      const T* const values = static_cast<const T*>(right.data) + k * right.row_stride;
      for (i64 row = 0; row < count; ++row) {
        const float factor = rows[row][k];
        for (i64 i = 0; i < right.columns; ++i)
          sums[row][i] = smalt::multiply_add(factor, float{values[i]}, sums[row][i]);
      }
    }
    for (i64 row = 0; row < count; ++row) {
      for (i64 i = 0; i < right.columns; ++i) totals[row][i] += sums[row][i];
    }
  }
};

}  // namespace smalt::cpu
