// The GEMM of blocks that are in cache, under the fused MLP and TiledProduct.
#pragma once

#include "backends/cpu/linalg/operand.hpp"
#include "backends/cpu/simd/prefetch.hpp"

namespace smalt::cpu {

// What is done to the sums before they are stored, in this order.
struct Epilogue {
  const float* biases = nullptr;  // One for each row, which its first `biased_strips` get.
  int biased_strips = 0;
  bool relu = false;
  // A ReLU's backward pass: its outputs, laid out as the result. Where one is zero, so is the sum.
  const float* gates = nullptr;
};

// result = left * right, or +=. The order of each sum depends on `depth` and `format` alone.
struct BlockGemm {
  Strips result;     // Its pitch is kStripWidth, as is the right operand's.
  GemmOperand left;  // Up to 3 rows past its last are read, and ignored.
  GemmOperand right;
  int rows;  // On tiles, a multiple of 16.
  int strips;
  int depth;  // K, in values. At least 1.
  GemmFormat format;
  bool accumulate = false;
  Epilogue epilogue;
  PrefetchQueue* upcoming = nullptr;
};

// On tiles, the thread must hold a TileScope.
void multiply(const BlockGemm& gemm);

}  // namespace smalt::cpu
