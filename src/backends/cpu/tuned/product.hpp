// The register-blocked matrix product under the fused MLP. It works on 32-bit words, each a float
// or, where the processor has bf16 dot products, two neighbours along the summed dimension.
#pragma once

#include "backends/cpu/tuned/vector.hpp"

namespace smalt::cpu {

// result = left * right, or +=. Rows are a multiple of 8, and columns of 16.
struct WordProduct {
  float* result;
  const float* left;
  const float* right;  // depth x columns, row-major, as is the result.
  int rows;
  int columns;
  int depth;
  int left_row_stride;
  int left_depth_stride;
  bool accumulate;
};

template <bool Pairs>
SMALT_INLINE Vector<float> add_product(Vector<float> sum, Vector<float> a, Vector<float> b) {
#ifdef __AVX512BF16__
  if constexpr (Pairs) return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
#endif
  return multiply_add(a, b, sum);
}

// All the rows of `Vectors` vectors of columns, so that their part of `right` stays in cache.
template <bool Pairs, int Rows, int Vectors>
void multiply_columns(const WordProduct& product, int first_column) {
  constexpr int kStep = kLanes<float>;
  const i64 columns = product.columns;
  for (i64 top = 0; top < product.rows; top += Rows) {
    float* result = product.result + top * columns + first_column;
    Vector<float> sums[Rows * Vectors];
    SMALT_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      sums[i] = product.accumulate ? load(result + i / Vectors * columns + i % Vectors * kStep)
                                   : Vector<float>{};
    }
    const float* left = product.left + top * product.left_row_stride;
    const float* right = product.right + first_column;
    for (int k = 0; k < product.depth; ++k, left += product.left_depth_stride, right += columns) {
      SMALT_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        // As an integer, so that no bit of a pair can change.
        const auto word = bit_cast<u32>(left[i64{i / Vectors} * product.left_row_stride]);
        sums[i] = add_product<Pairs>(sums[i], bit_cast<Vector<float>>(broadcast(word)),
                                     load(right + i % Vectors * kStep));
      }
    }
    SMALT_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      store<float>(result + i / Vectors * columns + i % Vectors * kStep, sums[i]);
    }
  }
}

template <bool Pairs>
void multiply(const WordProduct& product) {
  constexpr int kStep = kLanes<float>;
  constexpr int kWide = kVectorRegisters / 8;
  int column = 0;
  for (; column + kWide * kStep <= product.columns; column += kWide * kStep) {
    multiply_columns<Pairs, 4, kWide>(product, column);
  }
  if constexpr (kWide * kStep > 16) {
    for (; column + 2 * kStep <= product.columns; column += 2 * kStep) {
      multiply_columns<Pairs, 8, 2>(product, column);
    }
    if (column < product.columns) multiply_columns<Pairs, 8, 1>(product, column);
  }
}

}  // namespace smalt::cpu
