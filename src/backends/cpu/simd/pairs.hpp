// GEMM operands for bf16 dot products, whose 32-bit words each hold two neighbours along K, the
// summed dimension. Without those instructions, nothing here may be called.
#pragma once

#include "backends/cpu/simd/vector.hpp"

namespace smalt::cpu {

// A block in the two layouts that GEMMs read. Without pairs, both point to the same floats.
struct GemmOperand {
  float* pairs_along_rows = nullptr;     // For GEMMs whose K is its columns.
  float* pairs_along_columns = nullptr;  // For those whose K is its rows; null if none.
};

#ifdef __AVX512BF16__

inline constexpr bool kHasPairs = true;

SMALT_INLINE Vector<float> add_pair_products(Vector<float> sum, Vector<float> a, Vector<float> b) {
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}

// Stores `Vectors` vectors of an even row, and those below them. `first` counts from the block's
// start to the even row's, and `column` from there.
template <int Vectors>
SMALT_INLINE void store_pairs(const GemmOperand& to, u64 columns, u64 first, u64 column,
                              const Vector<float> (&upper)[Vectors],
                              const Vector<float> (&lower)[Vectors]) {
  float* const along_rows = to.pairs_along_rows + (first + column) / 2;
  __m512i both[Vectors];
  SMALT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    both[v] = bit_cast<__m512i>(_mm512_cvtne2ps_pbh(lower[v], upper[v]));
    const __m256i above = __builtin_shufflevector(both[v], both[v], 0, 1, 2, 3);
    const __m256i below = __builtin_shufflevector(both[v], both[v], 4, 5, 6, 7);
    std::memcpy(along_rows + v * kLanes<float> / 2, &above, sizeof above);
    std::memcpy(along_rows + (columns / 2) + v * kLanes<float> / 2, &below, sizeof below);
  }
  if (to.pairs_along_columns == nullptr) return;
  SMALT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const auto words = bit_cast<Vector<u16>>(both[v]);
    const Vector<u16> interleaved =
        __builtin_shufflevector(words, words, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7,
                                23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    store<float>(to.pairs_along_columns + first / 2 + column + v * kLanes<float>,
                 bit_cast<Vector<float>>(interleaved));
  }
}

// Zero wherever the bf16 value in the same place is.
SMALT_INLINE Vector<float> gated_by_pairs(Vector<float> values, const float* pairs) {
  __m256i gates;
  std::memcpy(&gates, pairs, sizeof gates);
  return _mm512_maskz_mov_ps(_mm256_test_epi16_mask(gates, gates), values);
}

#else

inline constexpr bool kHasPairs = false;

Vector<float> add_pair_products(Vector<float> sum, Vector<float> a, Vector<float> b);
template <int Vectors>
void store_pairs(const GemmOperand& to, u64 columns, u64 first, u64 column,
                 const Vector<float> (&upper)[Vectors], const Vector<float> (&lower)[Vectors]);
Vector<float> gated_by_pairs(Vector<float> values, const float* pairs);

#endif

}  // namespace smalt::cpu
