// The register-blocked GEMM under the fused MLP and TiledProduct, for operands that are in cache.
// It works on 32-bit words. Each is a float or, where the processor has bf16 dot products, a pair
// of neighbours along K, the summed dimension.
#pragma once

#include "backends/cpu/simd/pairs.hpp"
#include "backends/cpu/simd/prefetch.hpp"
#include "smalt/kernel.hpp"

namespace smalt::cpu {

// What is done to the accumulators while they are still in registers.
struct Epilogue {
  bool relu = false;
  // A ReLU's backward pass: its outputs, as GemmOperand::pairs_along_rows. Where one is zero, so is
  // the result.
  const float* gates = nullptr;
  GemmOperand packed;  // With pairs: if present, it is written in place of the floats.
};

// result = left * right, or +=. Rows are a multiple of 8, and columns of 16.
struct BlockGemm {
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

// Some adjacent columns of a right operand.
struct Panel {
  const float* first;
  i64 pitch;
};

// A tile of the result, Rows x Vectors vectors, whose accumulators stay in registers for all of K.
template <bool Pairs, int Rows, int Vectors>
class MicroKernel {
 public:
  // Covers rows `top` to `end` of `Vectors` vectors of columns, whose panel stays in cache.
  __attribute__((noinline)) static void sweep(const BlockGemm& gemm, i64 top, i64 end, i64 column,
                                              Panel panel) {
    for (; top < end; top += Rows) {
      if (gemm.upcoming != nullptr) gemm.upcoming->advance<2 * Vectors>();
      MicroKernel tile(gemm, top, column);
      if (gemm.accumulate) {
        tile.for_each_in(gemm.result, [](auto& /*sum*/, float* old) { __builtin_prefetch(old); });
      }
      tile.main_loop(panel);
      tile.run_epilogue();
    }
  }

 private:
  SMALT_INLINE MicroKernel(const BlockGemm& gemm, i64 top, i64 column)
      : gemm_(gemm), columns_(gemm.columns), top_(top), column_(column) {}

  template <class Visit>
  SMALT_INLINE void for_each(const Visit& visit) {
    SMALT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      SMALT_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(accumulators_[row][v]);
    }
  }

  // Also gives each accumulator's place in an array of the result's shape, with `PerWord` values a
  // word.
  template <int PerWord = 1, class Word, class Visit>
  SMALT_INLINE void for_each_in(Word* words, const Visit& visit) {
    words += (top_ * columns_ + column_) / PerWord;
    SMALT_UNROLL
    for (int row = 0; row < Rows; ++row, words += columns_ / PerWord) {
      SMALT_UNROLL
      for (int v = 0; v < Vectors; ++v)
        visit(accumulators_[row][v], words + v * kLanes<float> / PerWord);
    }
  }

  // Each step along K adds an outer product: a row of `right`, times each broadcast word of a
  // column of `left`.
  SMALT_INLINE void main_loop(Panel panel) {
    for_each([](Vector<float>& sum) { sum = Vector<float>{}; });
    const i64 row_stride = gemm_.left_row_stride;
    const i64 depth_stride = gemm_.left_depth_stride;
    const float* left = gemm_.left + top_ * row_stride;
    const float* right = panel.first;
    int remaining = gemm_.depth;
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
          Vector<float>& sum = accumulators_[row][v];
          if constexpr (Pairs) {
            sum = add_pair_products(sum, word, across[v]);
          } else {
            sum = multiply_add(word, across[v], sum);
          }
        }
      }
      left += depth_stride;
      right += panel.pitch;
    } while (--remaining != 0);
  }

  SMALT_INLINE void run_epilogue() {
    float* const result = gemm_.result;
    const Epilogue epilogue = gemm_.epilogue;
    if (gemm_.accumulate) {
      for_each_in(result, [](Vector<float>& sum, const float* old) { sum += load(old); });
    }
    if (epilogue.relu) {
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

  SMALT_INLINE void pack(const GemmOperand& to) const {
    SMALT_UNROLL
    for (int row = 0; row < Rows; row += 2) {
      store_pairs(to, columns_, (top_ + row) * columns_, column_, accumulators_[row],
                  accumulators_[row + 1]);
    }
  }

  const BlockGemm& gemm_;
  i64 columns_;
  i64 top_;
  i64 column_;
  Vector<float> accumulators_[Rows][Vectors];
};

inline constexpr int kPanelVectors = kVectorRegisters / 8;
inline constexpr int kPanelColumns = kPanelVectors * kLanes<float>;

template <bool Pairs>
void multiply_panel(const BlockGemm& gemm, int column, Panel panel) {
  // Six rows fill the registers. Up to two tiles of four make up the rest.
  const int in_sixes = gemm.rows - gemm.rows % 3 * 4;
  MicroKernel<Pairs, 6, kPanelVectors>::sweep(gemm, 0, in_sixes, column, panel);
  MicroKernel<Pairs, 4, kPanelVectors>::sweep(gemm, in_sixes, gemm.rows, column, panel);
}

// In a wide operand, a panel's rows are so far apart that they compete for a few sets of the first
// cache. So it is copied, as much at a time as that cache holds with room to spare.
template <bool Pairs>
__attribute__((noinline)) void multiply_copied_panel(const BlockGemm& gemm, int column) {
  constexpr int kDepth = kPanelColumns <= 16 ? 256 : 128;
  alignas(kVectorBytes) float copy[kDepth * kPanelColumns];
  for (int first = 0; first < gemm.depth; first += kDepth) {
    BlockGemm part = gemm;
    part.left += i64{first} * gemm.left_depth_stride;
    part.depth = min(gemm.depth - first, kDepth);
    part.accumulate |= first > 0;
    if (first + kDepth < gemm.depth) part.epilogue = {};
    for (int k = 0; k < part.depth; ++k) {
      const float* row = gemm.right + i64{first + k} * gemm.columns + column;
      std::memcpy(copy + k * kPanelColumns, row, kPanelColumns * sizeof(float));
    }
    multiply_panel<Pairs>(part, column, {copy, kPanelColumns});
  }
}

template <bool Pairs>
void block_gemm(const BlockGemm& gemm) {
  constexpr int kStep = kLanes<float>;
  constexpr int kColumnsWorthACopy = 128;
  const auto in_place = [&](int column) { return Panel{gemm.right + column, gemm.columns}; };
  int column = 0;
  for (; column + kPanelColumns <= gemm.columns; column += kPanelColumns) {
    gemm.columns >= kColumnsWorthACopy ? multiply_copied_panel<Pairs>(gemm, column)
                                       : multiply_panel<Pairs>(gemm, column, in_place(column));
  }
  if constexpr (kPanelColumns > 16) {
    for (; column + 2 * kStep <= gemm.columns; column += 2 * kStep) {
      MicroKernel<Pairs, 8, 2>::sweep(gemm, 0, gemm.rows, column, in_place(column));
    }
    if (column < gemm.columns) {
      MicroKernel<Pairs, 8, 1>::sweep(gemm, 0, gemm.rows, column, in_place(column));
    }
  }
}

}  // namespace smalt::cpu
