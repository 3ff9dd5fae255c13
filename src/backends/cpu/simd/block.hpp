// A block of floats in cache, and its moves from and to the caller's arrays.
#pragma once

#include <algorithm>

#include "backends/cpu/simd/transpose.hpp"
#include "smalt/kernel.hpp"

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

// What the matrix does not cover becomes `pad`.
__attribute__((noinline)) inline void load_block(const Matrix& from, const Block& to, float pad) {
  using detail::kStagedColumns;
  const auto load_into = [pad](const Matrix& matrix, const Block& block) {
    if (matrix.rows * matrix.columns < block.size()) std::fill_n(block.values, block.size(), pad);
    detail::for_each_element(matrix, block, [](auto element, float& value) { value = element; });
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
