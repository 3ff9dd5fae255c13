// A GEMM of float32 matrices on the tensor cores, for 16-bit models too large to fuse. TF32 has
// float16's precision and float32's range, so operands that were rounded to 16 bits pass through
// exactly, and deltas need no scale.
#pragma once

#include "kernels/linalg/gemm.hpp"

namespace smalt::cuda {

// A block takes a 128 x 128 tile of the result, and each of its eight warps 64 x 32 of that, two
// down and four across. An operand is K-major if its memory runs along the summed dimension. No
// extent reaches 2^31.
template <bool LeftKMajor, bool RightKMajor>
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

    SMALT_INLINE void publish(u32* panel) const {
      SMALT_UNROLL
      for (int i = 0; i < kShare; ++i) {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(panel[at(own_outer(i), own_k(i))]) : "f"(staged[i]));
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
      u32* a_panel = reinterpret_cast<u32*>(target::shared_memory) + 2 * turn * kPanelSize;
      u32* b_panel = a_panel + kPanelSize;
      next_left.publish(a_panel);
      next_right.publish(b_panel);
      __syncthreads();
      first += kDepth;
      next_left.fetch(product.left, top, first, end);
      next_right.fetch(right, left, first, end);
      SMALT_UNROLL
      for (int step = 0; step < kDepth; step += 8) {
        const int k = step + quad;
        SMALT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int r = row + 16 * i;
          SMALT_UNROLL
          for (int j = 0; j < 4; ++j) {
            const int c = warp_column + 8 * j + threadIdx.x % 32 / 4;
            float* d = accumulator[i][j];
            asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                : "r"(a_panel[Left::at(r, k)]), "r"(a_panel[Left::at(r + 8, k)]),
                  "r"(a_panel[Left::at(r, k + 4)]), "r"(a_panel[Left::at(r + 8, k + 4)]),
                  "r"(b_panel[Right::at(c, k)]), "r"(b_panel[Right::at(c, k + 4)]));
          }
        }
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
