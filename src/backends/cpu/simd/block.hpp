// A block of floats in cache, and its moves from and to the caller's arrays.
#pragma once

#include <algorithm>

#include "backends/cpu/simd/transpose.hpp"
#include "kernels/nn/range.hpp"

namespace smalt::cpu {

inline constexpr int kBlockRows = 64;

// Row-major, with a multiple of 16 columns.
struct Block {
  float* values;
  int rows;
  int columns;

  int size() const { return rows * columns; }
  float* row(int index) const { return values + i64{index} * columns; }
};

// What the type cannot hold becomes NaN.
inline void round_block(const Block& block, DType precision) {
#ifdef __F16C__
  if (precision == DType::float16) {
    for (float *at = block.values, *end = at + block.size(); at != end; at += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(at), _MM_FROUND_TO_NEAREST_INT);
      const __m256 rounded = _mm256_cvtph_ps(halves);
      _mm256_storeu_ps(at, _mm256_fmadd_ps(rounded, _mm256_setzero_ps(), rounded));
    }
    return;
  }
#endif
  if (precision == DType::float32) return;
  with_float_type(precision, [&]<class T>(T) {
    for (int i = 0, end = block.size(); i < end; ++i)
      block.values[i] = nn::finite_or_nan(T(block.values[i]));
  });
}

namespace detail {

inline constexpr int kStagedColumns = 16;

// Calls visit(element of the matrix, element of the block).
template <class Visit>
__attribute__((noinline)) void for_each_element(Matrix matrix, const Block block,
                                                const Visit visit) {
  if (matrix.columns == block.columns &&
      matrix.row_stride == block.columns * matrix.column_stride) {
    matrix.columns *= std::exchange(matrix.rows, 1);
  }
  with_float_type(matrix.dtype, [&]<class T>(T) {
    for (int row = 0; row < matrix.rows; ++row) {
      T* __restrict outside = static_cast<T*>(matrix.data) + row * matrix.row_stride;
      float* __restrict inside = block.row(row);
      if (matrix.column_stride == 1) {
        for (i64 i = 0; i < matrix.columns; ++i) visit(outside[i], inside[i]);
      } else {
        for (i64 i = 0; i < matrix.columns; ++i)
          visit(outside[i * matrix.column_stride], inside[i]);
      }
    }
  });
}

inline bool is_worth_transposing(const Matrix& matrix, const Block& block) {
  return matrix.row_stride == 1 && matrix.column_stride != 1 && block.rows % 16 == 0 &&
         block.rows <= kBlockRows;
}

inline Matrix staged_part(const Matrix& matrix, i64 first) {
  return matrix.column_range(first, min(matrix.columns - first, i64{kStagedColumns})).transposed();
}

}  // namespace detail

// What the matrix does not cover becomes `pad`. If `Screened`, infinities become NaN.
template <bool Screened = false>
__attribute__((noinline)) void load_block(const Matrix& from, const Block& to, float pad) {
  using detail::kStagedColumns;
  const auto load_into = [pad](const Matrix& matrix, const Block& block) {
    if (matrix.rows * matrix.columns < block.size()) std::fill_n(block.values, block.size(), pad);
    detail::for_each_element(matrix, block, [](auto element, float& value) {
      value = Screened ? nn::finite_or_nan(element) : float{element};
    });
  };
  if (!detail::is_worth_transposing(from, to)) return load_into(from, to);
  alignas(kVectorBytes) float staged[kStagedColumns * kBlockRows];
  if (from.columns <= to.columns - kStagedColumns) std::fill_n(to.values, to.size(), pad);
  for (i64 first = 0; first < from.columns; first += kStagedColumns) {
    load_into(detail::staged_part(from, first), {staged, kStagedColumns, to.rows});
    transpose(staged, to.rows, kStagedColumns, to.rows, to.values + first, to.columns);
  }
}

__attribute__((noinline)) inline void store_block(const Block& from, const Matrix& to) {
  using detail::kStagedColumns;
  const auto put = []<class T>(T& element, float value) { element = T(value); };
  if (!detail::is_worth_transposing(to, from)) return detail::for_each_element(to, from, put);
  alignas(kVectorBytes) float staged[kStagedColumns * kBlockRows];
  for (i64 first = 0; first < to.columns; first += kStagedColumns) {
    transpose(from.values + first, from.columns, from.rows, kStagedColumns, staged, from.rows);
    detail::for_each_element(detail::staged_part(to, first), {staged, kStagedColumns, from.rows},
                             put);
  }
}

}  // namespace smalt::cpu
