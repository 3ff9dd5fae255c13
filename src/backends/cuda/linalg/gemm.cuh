// A GEMM of float32 matrices on the tensor cores, for whatever no fused MLP takes. Operands that
// were rounded to 16 bits pass through TF32 exactly, and for float32 the products are `Split`.
#pragma once

#include "backends/cuda/ptx/tf32.cuh"
#include "kernels/linalg/gemm.hpp"

namespace smalt::cuda {

// A block takes a 128 x 128 tile of the result, and each of its eight warps 64 x 32 of that, two
// down and four across. An operand is K-major if its memory runs along the summed dimension. No
// extent reaches 2^31.
template <bool LeftKMajor, bool RightKMajor, bool Split>
struct Tf32Gemm {
  static constexpr int kTile = 128;
  static constexpr int kDepth = 16;
  static constexpr int kThreads = 256;
  static constexpr int kPanelSize = kTile * (kDepth + 4);

  linalg::Gemm product;

  // A kTile x kDepth part of an operand, on its way through registers to shared memory. The padding
  // puts the 32 words of a fragment in different banks.
  template <bool KMajor>
  struct Panel {
    static constexpr int kShare = kTile * kDepth / kThreads;

    float staged[kShare];

    static SMALT_INLINE int at(int outer, int k) {
      return KMajor ? outer * (kDepth + 4) + k : k * (kTile + 8) + outer;
    }
    static SMALT_INLINE int own_outer(int i) {
      return KMajor ? threadIdx.x / kDepth + i * (kThreads / kDepth) : threadIdx.x % kTile;
    }
    static SMALT_INLINE int own_k(int i) {
      return KMajor ? threadIdx.x % kDepth : threadIdx.x / kTile + i * (kThreads / kTile);
    }

    SMALT_INLINE void fetch(const Matrix& source, int first, int k, int end) {
      const float* corner = static_cast<const float*>(source.data) +
                            source.offset(first + own_outer(0), k + own_k(0));
      const i64 step =
          KMajor ? kThreads / kDepth * source.row_stride : kThreads / kTile * source.column_stride;
      const int rows = min(static_cast<int>(source.rows) - first, kTile);
      const int depth = min(end - k, kDepth);
      SMALT_UNROLL
      for (int i = 0; i < kShare; ++i) {
        staged[i] = own_outer(i) < rows && own_k(i) < depth ? __ldca(corner + i * step) : 0;
      }
    }

    SMALT_INLINE void publish(float* panel) const {
      SMALT_UNROLL
      for (int i = 0; i < kShare; ++i) {
        panel[at(own_outer(i), own_k(i))] = Split ? staged[i] : round_to_tf32(staged[i]);
      }
    }
  };

  SMALT_INLINE void operator()(Group& /*group*/) const {
    using Left = Panel<LeftKMajor>;
    using Right = Panel<RightKMajor>;
    const u32 across = ceil_div(product.result.columns, kTile);
    const u32 down = ceil_div(product.result.rows, kTile);
    const int split = blockIdx.x / across / down;
    const int top = blockIdx.x / across % down * kTile;
    const int left = blockIdx.x % across * kTile;
    const int row = threadIdx.x / 128 * 64 + threadIdx.x % 32 / 4;
    const int warp_column = threadIdx.x / 32 % 4 * 32;
    const int quad = threadIdx.x % 4;
    const Matrix right = product.right.transposed();
    const int end = min((split + 1) * product.split_depth(), product.left.columns);

    // Main loop. Shared memory is double-buffered, and the next panels are fetched into registers
    // while these are multiplied. A warp's accumulator is 4 x 4 fragments of 16 x 8.
    float accumulator[4][4][4] = {};
    Left next_left;
    Right next_right;
    int first = split * product.split_depth();
    next_left.fetch(product.left, top, first, end);
    next_right.fetch(right, left, first, end);
    for (int turn = 0; first < end; turn ^= 1) {
      float* a_panel = reinterpret_cast<float*>(target::shared_memory) + 2 * turn * kPanelSize;
      float* b_panel = a_panel + kPanelSize;
      next_left.publish(a_panel);
      next_right.publish(b_panel);
      __syncthreads();
      first += kDepth;
      next_left.fetch(product.left, top, first, end);
      next_right.fetch(right, left, first, end);
      Tf32Right b[4];
      SMALT_UNROLL
      for (int e = 0; e < 16; ++e) {
        const int column = warp_column + e / 4 * 8 + threadIdx.x % 32 / 4;
        b[e / 4].value[e % 4] = b_panel[Right::at(column, e % 4 * 4 + quad)];
      }
      SMALT_UNROLL
      for (int i = 0; i < 4; ++i) {
        Tf32Left a;
        SMALT_UNROLL
        for (int e = 0; e < 8; ++e) {
          a.value[e] = a_panel[Left::at(row + 16 * i + e % 2 * 8, e / 2 * 4 + quad)];
        }
        SMALT_UNROLL
        for (int j = 0; j < 4; ++j) add_product<Split>(accumulator[i][j], a, b[j]);
      }
    }

    // Epilogue: store the accumulator, or add it, to this split of K's result.
    const Matrix result = product.result_of(split);
    SMALT_UNROLL
    for (int e = 0; e < 64; ++e) {
      const i64 r = top + row + e / 16 * 16 + e % 4 / 2 * 8;
      const i64 c = left + warp_column + e / 4 % 4 * 8 + 2 * quad + e % 2;
      if (r >= result.rows || c >= result.columns) continue;
      float& value = static_cast<float*>(result.data)[result.offset(r, c)];
      const float sum = accumulator[e / 16][e / 4 % 4][e % 4];
      value = product.accumulate ? value + sum : sum;
    }
  }
};

}  // namespace smalt::cuda
