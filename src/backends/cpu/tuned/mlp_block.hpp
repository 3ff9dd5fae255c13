// A block of rows on its way through the fused MLP: its operands' two layouts, and its moves from
// and to the caller's arrays.
#pragma once

#include <algorithm>

#include "backends/cpu/tuned/vector.hpp"
#include "smalt/kernel.hpp"

namespace smalt::cpu {

inline constexpr int kBlockRows = 64;

// Row-major floats, with a multiple of 16 rows and of 16 columns.
struct Block {
  float* values;
  int rows;
  int columns;

  int size() const { return rows * columns; }
  float* row(int index) const { return values + i64{index} * columns; }
};

// A block as products read it. Without pairs, the two are the same floats.
struct Operand {
  float* pairs_along_rows;     // For sums over its columns.
  float* pairs_along_columns;  // For sums over its rows. Null if there will be none.
};

inline void round_block(const Block& block, DType precision) {
  with_float_type(precision, [&]<class T>(T) {
    for (int i = 0, end = block.size(); i < end; ++i) block.values[i] = T(block.values[i]);
  });
}

inline void pack_pairs([[maybe_unused]] const Block& block,
                       [[maybe_unused]] const Operand& operand) {
#ifdef __AVX512BF16__
  const auto narrowed = [](const float* low, const float* high) {
    return bit_cast<__m512i>(_mm512_cvtne2ps_pbh(load(high), load(low)));
  };
  for (int i = 0, end = block.size(); i < end; i += 32) {
    _mm512_storeu_si512(operand.pairs_along_rows + i / 2,
                        narrowed(block.values + i, block.values + i + 16));
  }
  if (operand.pairs_along_columns == nullptr) return;
  const __m512i interleave =
      _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                       21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const Block from = block;
  float* to = operand.pairs_along_columns;
  for (int row = 0; row < from.rows; row += 2) {
    for (int column = 0; column < from.columns; column += 16, to += 16) {
      const __m512i both = narrowed(from.row(row) + column, from.row(row + 1) + column);
      _mm512_storeu_si512(to, _mm512_permutexvar_epi16(interleave, both));
    }
  }
#endif
}

// Calls visit(element of the matrix, element of the block), in the order of the matrix's memory.
template <class Visit>
void for_each_element(const Matrix matrix, const Block block, const Visit& visit) {
  with_float_type(matrix.dtype, [&]<class T>(T) {
    T* elements = static_cast<T*>(matrix.data);
    if (matrix.column_stride == 1) {
      for (int row = 0; row < matrix.rows; ++row) {
        T* __restrict outside = elements + row * matrix.row_stride;
        float* __restrict inside = block.row(row);
        for (i64 column = 0; column < matrix.columns; ++column)
          visit(outside[column], inside[column]);
      }
      return;
    }
    for (i64 column = 0; column < matrix.columns; ++column) {
      for (int row = 0; row < matrix.rows; ++row) {
        visit(elements[matrix.offset(row, column)], block.row(row)[column]);
      }
    }
  });
}

// What the matrix does not cover becomes `pad`.
inline void load_block(const Matrix& from, const Block& to, float pad) {
  if (from.rows < to.rows || from.columns < to.columns) std::fill_n(to.values, to.size(), pad);
  for_each_element(from, to, [](auto element, float& value) { value = element; });
}

inline void store_block(const Block& from, const Matrix& to) {
  for_each_element(to, from, []<class T>(T& element, float value) { element = T(value); });
}

}  // namespace smalt::cpu
