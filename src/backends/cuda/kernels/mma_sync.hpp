// The half of warpgroup.hpp for compute capability 8.0 and later. Products finish at once.
#pragma once

namespace smalt::cuda {

SMALT_INLINE void publish_tiles() {}
// On Ampere, the assembler would otherwise load operands so far ahead that it spills.
SMALT_INLINE void begin_products() {
#if __CUDA_ARCH__ < 900
  __syncwarp();
#endif
}
SMALT_INLINE void commit_products() {}
template <int Pending>
SMALT_INLINE void await_products() {}

// 16 x 8 sums += (16 x 16) * (16 x 8).
template <class T>
SMALT_INLINE void multiply_warp(float* d, const u32* a, const u32* b) {
#define SMALT_MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<T, Half>) SMALT_MMA("f16");
  if constexpr (is_same<T, BFloat16>) SMALT_MMA("bf16");
#undef SMALT_MMA
}

// One step of 16 along the summed dimension. N is a multiple of 16.
template <class T, int N, class Left, class Right>
SMALT_INLINE void multiply_step(float* d, Left left, Right right, bool accumulate) {
  const int core = lane() / 8;
  const u32 row_in_core = lane() % 8 * 16;
  if constexpr (requires { left.address; }) {
    u32 a[4];
    load_cores<Left::kTransposed>(
        a, left.advanced(16 * warp_in_group() + core % 2 * 8, core / 2 * 8).address + row_in_core);
    multiply_step<T, N>(d, a, right, accumulate);
  } else {
    const Right own{right.advanced(core / 2 * 8, core % 2 * 8).address + row_in_core};
    SMALT_UNROLL
    for (int i = 0; i < N / 2; ++i) d[i] = accumulate ? d[i] : 0;
    SMALT_UNROLL
    for (int n = 0; n < N; n += 16) {
      u32 b[4];
      load_cores<Right::kTransposed>(b, own.advanced(n, 0).address);
      multiply_warp<T>(d + n / 2, left, b);
      multiply_warp<T>(d + n / 2 + 4, left, b + 2);
    }
  }
}

}  // namespace smalt::cuda
