// GEMMs by a warpgroup: four warps that together own 64 rows of the result. Hopper runs them as
// wgmma, which is asynchronous. Other GPUs, and Hopper under SMALT_MMA_SYNC, run the same calls as
// mma.sync, with the same layouts.
//
// Registers: warp w holds rows 16w to 16w + 15. In each block of 8 columns, lane l holds columns
// 2(l % 4) and 2(l % 4) + 1 of two rows: row l / 4 (its "upper" pair) and row l / 4 + 8 (its
// "lower" pair). So a row is spread over a quad of four adjacent lanes.
//
// Shared memory: a tile is made of core matrices, each 8 x 8 16-bit values in 128 contiguous bytes.
// A core matrix touches every bank once, so no swizzle is needed, and one copy of a tile serves
// both as a K-major and as an MN-major operand.
#pragma once

#include "smalt/kernel.hpp"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(SMALT_MMA_SYNC)
#define SMALT_WGMMA 1
#endif

namespace smalt::cuda {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kTileRows = 64;
inline constexpr int kCoreMatrixBytes = 128;

// One thread's part of a 64 x N float32 result: for each block of 8 columns, its upper pair and
// then its lower. So value[i] is in row i / 2 % 2 of the thread's two, and in block i / 4.
template <int N>
struct Accumulator {
  float value[N / 2];
};

// One thread's part of a 64 x K left operand, as pairs of 16-bit values. Their order is an
// Accumulator's, so one GEMM's result, once rounded, is the next one's operand without a shuffle.
template <int K>
struct Fragment {
  u32 pair[K / 4];
};

// A shared-memory descriptor: where an operand starts, and the bytes from one core matrix to the
// next along the outer dimension (M or N) and along the inner one (K). A stride of zero repeats a
// core matrix. If Transposed, the operand is MN-major: a core matrix's contiguous 16 bytes run
// along the outer dimension. Otherwise it is K-major.
template <int OuterStride, int InnerStride, bool Transposed>
struct SmemDescriptor {
  static constexpr bool kTransposed = Transposed;

  u32 address;

  // The part that starts so many elements further on. Both are multiples of 8.
  SMALT_INLINE SmemDescriptor advanced(int outer, int inner) const {
    return {address + outer / 8 * OuterStride + inner / 8 * InnerStride};
  }
  // As wgmma takes it, in units of 16 bytes: the address, the leading-dimension byte offset at bit
  // 16, and the stride-dimension byte offset at bit 32. The swizzle mode is left at none.
  SMALT_INLINE u64 encoded() const {
    return u64{OuterStride >> 4} << 32 | ((address >> 4) + (InnerStride >> 4 << 16));
  }
};

SMALT_INLINE int lane() { return threadIdx.x % 32; }
SMALT_INLINE int warp_in_warpgroup() { return threadIdx.x / 32 % 4; }
// The shuffle tells the compiler that the warp agrees, so addresses stay in uniform registers.
SMALT_INLINE int warpgroup_index() { return __shfl_sync(~0U, threadIdx.x / kWarpgroupSize, 0); }

SMALT_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Each warpgroup has a named barrier of its own. Number 0 is __syncthreads()'s.
SMALT_INLINE void warpgroup_barrier(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

// A barrier that also tells whether any thread's `condition` holds.
SMALT_INLINE bool warpgroup_any(int warpgroup, bool condition) {
  u32 any;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(warpgroup + 1), "r"(u32{condition})
      : "memory");
  return any != 0;
}

// Rounds two floats to a pair of T, which is Half or BFloat16. A ReLU is part of that instruction.
template <class T, bool Relu = false>
SMALT_INLINE u32 pack(float first, float second) {
  u32 pair;
#define SMALT_PACK(kind) asm("cvt.rn." kind " %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second))
  if constexpr (is_same<T, Half>) {
    if constexpr (Relu) SMALT_PACK("relu.f16x2.f32");
    if constexpr (!Relu) SMALT_PACK("f16x2.f32");
  } else {
    if constexpr (Relu) SMALT_PACK("relu.bf16x2.f32");
    if constexpr (!Relu) SMALT_PACK("bf16x2.f32");
  }
#undef SMALT_PACK
  return pair;
}

template <class T>
SMALT_INLINE float unpack(u32 pair, int which) {
  return bit_cast<T>(static_cast<u16>(pair >> (16 * which)));
}

// sum + 0 * pair, on float16 pairs: each half of `sum` becomes NaN where that of `pair` is infinite
// or NaN, and is otherwise unchanged.
SMALT_INLINE u32 propagate_nan(u32 sum, u32 pair) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(0));
  return sum;
}

// The products of two pairs of float16.
SMALT_INLINE u32 multiply_pairs(u32 first, u32 second) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

// One warp's d += a * b, for a 16 x 16 fragment `a` and a 16 x 8 fragment `b`.
template <class T>
SMALT_INLINE void mma_m16n8k16(float* d, const u32* a, const u32* b) {
#define SMALT_MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<T, Half>) SMALT_MMA("f16");
  if constexpr (is_same<T, BFloat16>) SMALT_MMA("bf16");
#undef SMALT_MMA
}

// Loads four core matrices. Lanes 8i to 8i + 7 give the addresses of the rows of number i.
template <bool Transposed>
SMALT_INLINE void ldmatrix_x4(u32* words, u32 address) {
#define SMALT_LOAD(kind)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "r"(address)                                                          \
               : "memory")
  if constexpr (Transposed) SMALT_LOAD(".trans");
  if constexpr (!Transposed) SMALT_LOAD("");
#undef SMALT_LOAD
}

// A tile of 64 rows in shared memory, stored one block of 8 columns after another.
struct RowTile {
  static constexpr int kBlockBytes = kTileRows / 8 * kCoreMatrixBytes;

  u32 address;

  // The tile as the operand of a GEMM whose K runs along its columns, and along its rows.
  SMALT_INLINE SmemDescriptor<kCoreMatrixBytes, kBlockBytes, false> k_major() const {
    return {address};
  }
  SMALT_INLINE SmemDescriptor<kBlockBytes, kCoreMatrixBytes, true> mn_major() const {
    return {address};
  }

  template <int K>
  SMALT_INLINE void store(const Fragment<K>& values) const {
#if __CUDA_ARCH__ >= 900
    SMALT_UNROLL
    for (int i = 0; i < K / 4; i += 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                       lane_row() + i / 2 * kBlockBytes),
                   "r"(values.pair[i]), "r"(values.pair[i + 1]), "r"(values.pair[i + 2]),
                   "r"(values.pair[i + 3])
                   : "memory");
    }
#else
    const u32 own = address + warp_in_warpgroup() * 2 * kCoreMatrixBytes + lane() * 4;
    SMALT_UNROLL
    for (int i = 0; i < K / 4; ++i) {
      asm volatile(
          "st.shared.u32 [%0], %1;" ::"r"(own + i / 2 * kBlockBytes + i % 2 * kCoreMatrixBytes),
          "r"(values.pair[i])
          : "memory");
    }
#endif
  }

  // This warp's rows of columns 16 * step to 16 * step + 15.
  SMALT_INLINE Fragment<16> load(int step) const {
    Fragment<16> values;
    ldmatrix_x4<false>(values.pair, lane_row() + 2 * step * kBlockBytes);
    return values;
  }

 private:
  SMALT_INLINE u32 lane_row() const {
    return address + warp_in_warpgroup() * 2 * kCoreMatrixBytes + lane() % 16 * 16 +
           lane() / 16 * kBlockBytes;
  }
};

// The compiler does not know that wgmma goes on using its registers after it is issued. These emit
// no instruction, but keep it from moving an access to the registers past them. Call them before
// wgmma_fence() and after wgmma_wait().
template <int N>
SMALT_INLINE void fence_registers(Accumulator<N>& accumulator) {
  SMALT_UNROLL
  for (float& value : accumulator.value) asm volatile("" : "+f"(value)::"memory");
}
template <int K>
SMALT_INLINE void fence_registers(Fragment<K>& values) {
  SMALT_UNROLL
  for (u32& pair : values.pair) asm volatile("" : "+r"(pair)::"memory");
}

}  // namespace smalt::cuda

#ifdef SMALT_WGMMA
#include "backends/cuda/ptx/wgmma.cuh"
#else
#include "backends/cuda/ptx/mma_sync.cuh"
#endif

namespace smalt::cuda {

// Issues accumulator = left * right, or += if Accumulate, for a 64 x K `left` and a K x N `right`.
// `left` is a Fragment or an SmemDescriptor, and `right` an SmemDescriptor. Call it between
// wgmma_fence() and wgmma_commit(); the result is ready after wgmma_wait().
template <class T, int K, bool Accumulate, int N, class Left, class Right>
SMALT_INLINE void warpgroup_gemm(Accumulator<N>& accumulator, const Left& left, Right right) {
  SMALT_UNROLL
  for (int k = 0; k < K; k += 16) {
    if constexpr (requires { left.pair; }) {
      mma_k16<T, N>(accumulator.value, &left.pair[k / 4], right.advanced(0, k),
                    Accumulate || k > 0);
    } else {
      mma_k16<T, N>(accumulator.value, left.advanced(0, k), right.advanced(0, k),
                    Accumulate || k > 0);
    }
  }
}

}  // namespace smalt::cuda
