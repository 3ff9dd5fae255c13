// warpgroup.hpp's GEMMs for compute capability 8.0 and later, as ldmatrix and mma.sync. Those are
// synchronous, so the calls that fence and wait for wgmma have next to nothing to do.
#pragma once

namespace smalt::cuda {

SMALT_INLINE void fence_async_proxy() {}
// On Ampere, the assembler would otherwise load operands so far ahead that it spills.
SMALT_INLINE void wgmma_fence() {
#if __CUDA_ARCH__ < 900
  __syncwarp();
#endif
}
SMALT_INLINE void wgmma_commit() {}
template <int Pending>
SMALT_INLINE void wgmma_wait() {}

// One step of 16 along K, for this warp's 16 rows. N is a multiple of 16. mma.sync takes only
// registers, so operands in shared memory are loaded as fragments, 16 x 16 values at a time.
template <class T, int N, class Left, class Right>
SMALT_INLINE void mma_k16(float* d, Left left, Right right, bool accumulate) {
  const int core = lane() / 8;
  const u32 row_in_core = lane() % 8 * 16;
  if constexpr (requires { left.address; }) {
    u32 a[4];
    ldmatrix_x4<Left::kTransposed>(
        a,
        left.advanced(16 * warp_in_warpgroup() + core % 2 * 8, core / 2 * 8).address + row_in_core);
    mma_k16<T, N>(d, a, right, accumulate);
  } else {
    const Right own{right.advanced(core / 2 * 8, core % 2 * 8).address + row_in_core};
    SMALT_UNROLL
    for (int i = 0; i < N / 2; ++i) d[i] = accumulate ? d[i] : 0;
    SMALT_UNROLL
    for (int n = 0; n < N; n += 16) {
      u32 b[4];
      ldmatrix_x4<Right::kTransposed>(b, own.advanced(n, 0).address);
      mma_m16n8k16<T>(d + n / 2, left, b);
      mma_m16n8k16<T>(d + n / 2 + 4, left, b + 2);
    }
  }
}

}  // namespace smalt::cuda
