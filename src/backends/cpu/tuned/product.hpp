// The register-blocked matrix product under the fused MLP. It works on 32-bit words, each a float
// or, where the processor has bf16 dot products, two neighbours along the summed dimension.
#pragma once

#include "backends/cpu/tuned/pairs.hpp"
#include "backends/cpu/tuned/prefetch.hpp"

namespace smalt::cpu {

// What happens to the sums while they are still in registers.
struct Epilogue {
  bool rectify = false;
  // An operand of the result's shape, along its rows. Where it is zero, so is the result.
  const float* gates = nullptr;
  Operand packed;  // With pairs: if present, it is written in place of the floats.
};

// result = left * right, or +=. Rows are a multiple of 8, and columns of 16.
struct WordProduct {
  float* result;
  const float* left;
  const float* right;  // depth x columns, row-major, as is the result.
  int rows;
  int columns;
  int depth;  // At least 1.
  int left_row_stride;
  int left_depth_stride;
  bool accumulate;
  Epilogue epilogue;
  PrefetchQueue* upcoming = nullptr;
};

template <bool Pairs, int Rows, int Vectors>
class ProductTile {
 public:
  // Covers rows `top` to `end` of `Vectors` vectors of columns, whose part of `right` stays in
  // cache.
  __attribute__((noinline)) static void sweep(const WordProduct& product, i64 top, i64 end,
                                              i64 column) {
    for (; top < end; top += Rows) {
      if (product.upcoming != nullptr) product.upcoming->advance<2 * Vectors>();
      ProductTile tile(product, top, column);
      tile.sum();
      tile.finish();
    }
  }

 private:
  SMALT_INLINE ProductTile(const WordProduct& product, i64 top, i64 column)
      : product_(product), columns_(product.columns), top_(top), column_(column) {}

  template <class Visit>
  SMALT_INLINE void for_each(const Visit& visit) {
    SMALT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      SMALT_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(sums_[row][v]);
    }
  }

  // Also gives each sum's place in an array of the result's shape, with `PerWord` values a word.
  template <int PerWord = 1, class Word, class Visit>
  SMALT_INLINE void for_each_in(Word* words, const Visit& visit) {
    words += (top_ * columns_ + column_) / PerWord;
    SMALT_UNROLL
    for (int row = 0; row < Rows; ++row, words += columns_ / PerWord) {
      SMALT_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(sums_[row][v], words + v * kLanes<float> / PerWord);
    }
  }

  SMALT_INLINE void sum() {
    for_each([](Vector<float>& sum) { sum = Vector<float>{}; });
    const i64 row_stride = product_.left_row_stride;
    const i64 depth_stride = product_.left_depth_stride;
    const float* left = product_.left + top_ * row_stride;
    const float* right = product_.right + column_;
    int remaining = product_.depth;
    do {
      Vector<float> across[Vectors];
      SMALT_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = load(right + v * kLanes<float>);
      SMALT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        // As an integer, so that no bit of a pair can change.
        const auto word = bit_cast<Vector<float>>(broadcast(bit_cast<u32>(left[row * row_stride])));
        SMALT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          Vector<float>& sum = sums_[row][v];
          if constexpr (Pairs) {
            sum = add_pair_products(sum, word, across[v]);
          } else {
            sum = multiply_add(word, across[v], sum);
          }
        }
      }
      left += depth_stride;
      right += columns_;
    } while (--remaining != 0);
  }

  SMALT_INLINE void finish() {
    float* const result = product_.result;
    const Epilogue epilogue = product_.epilogue;
    if (product_.accumulate) {
      for_each_in(result, [](Vector<float>& sum, const float* old) { sum += load(old); });
    }
    if (epilogue.rectify) {
      for_each([](Vector<float>& sum) { sum = sum <= 0 ? Vector<float>{} : sum; });
    } else if (epilogue.gates != nullptr) {
      for_each_in<Pairs ? 2 : 1>(epilogue.gates, [](Vector<float>& sum, const float* gates) {
        if constexpr (Pairs) {
          sum = gated_by_pairs(sum, gates);
        } else {
          sum = load(gates) == 0 ? Vector<float>{} : sum;
        }
      });
    }
    if constexpr (Pairs) {
      if (epilogue.packed.pairs_along_rows != nullptr) return pack(epilogue.packed);
    }
    for_each_in(result, [](Vector<float>& sum, float* to) { store<float>(to, sum); });
  }

  SMALT_INLINE void pack(const Operand& to) const {
    SMALT_UNROLL
    for (int row = 0; row < Rows; row += 2) {
      store_pairs(to, columns_, (top_ + row) * columns_, column_, sums_[row], sums_[row + 1]);
    }
  }

  const WordProduct& product_;
  i64 columns_;
  i64 top_;
  i64 column_;
  Vector<float> sums_[Rows][Vectors];
};

template <bool Pairs>
void multiply(const WordProduct& product) {
  constexpr int kStep = kLanes<float>;
  constexpr int kWide = kVectorRegisters / 8;
  // Six rows fill the registers. Up to two tiles of four make up the rest.
  const int rows = product.rows;
  const int in_sixes = rows - rows % 3 * 4;
  int column = 0;
  for (; column + kWide * kStep <= product.columns; column += kWide * kStep) {
    ProductTile<Pairs, 6, kWide>::sweep(product, 0, in_sixes, column);
    ProductTile<Pairs, 4, kWide>::sweep(product, in_sixes, rows, column);
  }
  if constexpr (kWide * kStep > 16) {
    for (; column + 2 * kStep <= product.columns; column += 2 * kStep) {
      ProductTile<Pairs, 8, 2>::sweep(product, 0, rows, column);
    }
    if (column < product.columns) ProductTile<Pairs, 8, 1>::sweep(product, 0, rows, column);
  }
}

}  // namespace smalt::cpu
