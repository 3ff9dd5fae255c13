// Matrix products by a warpgroup: 128 threads that own 64 rows. Hopper runs them as wgmma, which
// is asynchronous; other GPUs, or SMALT_MMA_SYNC, run the same calls as mma.sync.
//
// Registers: warp w has rows 16w to 16w + 15. In each block of 8 columns, lane l has columns
// 2(l % 4) and the next, of row l / 4 (its "upper" pair) and of that row + 8 (its "lower" pair).
//
// Shared memory: tiles are made of 8 x 8 "cores" of 128 contiguous bytes. A core spans every bank
// once, so no swizzle is needed, and any multiple of 8 rows or columns can be read either way
// round.
#pragma once

#include "smalt/kernel.hpp"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(SMALT_MMA_SYNC)
#define SMALT_WGMMA 1
#endif

namespace smalt::cuda {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kTileRows = 64;
inline constexpr int kCoreBytes = 128;

// 64 x N sums: for each block of 8 columns, the upper pair, then the lower.
template <int N>
struct Sums {
  float value[N / 2];
};

// 64 x K 16-bit values in the same order, a pair to a word. So one product's result, once packed,
// is the next one's left operand.
template <int K>
struct Packed {
  u32 pair[K / 4];
};

// An operand in shared memory. "Outer" is the dimension that the product keeps. If Transposed, a
// core's contiguous 16 bytes run along it; otherwise they run along the summed dimension.
template <int OuterStride, int InnerStride, bool Transposed>
struct Operand {
  static constexpr bool kTransposed = Transposed;

  u32 address;

  SMALT_INLINE Operand advanced(int outer, int inner) const {
    return {address + outer / 8 * OuterStride + inner / 8 * InnerStride};
  }
  SMALT_INLINE u64 descriptor() const {
    return u64{OuterStride >> 4} << 32 | ((address >> 4) + (InnerStride >> 4 << 16));
  }
};

SMALT_INLINE int lane() { return threadIdx.x % 32; }
SMALT_INLINE int warp_in_group() { return threadIdx.x / 32 % 4; }
// The shuffle tells the compiler that the warp agrees, so addresses stay in uniform registers.
SMALT_INLINE int warpgroup_index() { return __shfl_sync(~0U, threadIdx.x / kWarpgroupSize, 0); }

SMALT_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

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

// T is Half or BFloat16.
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

// sum + 0 * pair, in float16: each half becomes NaN where the pair's is not finite.
SMALT_INLINE u32 spoil(u32 sum, u32 pair) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(0));
  return sum;
}

// Loads four cores. Lanes 8i to 8i + 7 give the addresses of core i's rows.
template <bool Transposed>
SMALT_INLINE void load_cores(u32* words, u32 address) {
#define SMALT_LOAD(kind)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "r"(address)                                                          \
               : "memory")
  if constexpr (Transposed) SMALT_LOAD(".trans");
  if constexpr (!Transposed) SMALT_LOAD("");
#undef SMALT_LOAD
}

// 64 rows in shared memory, stored one block of 8 columns after another.
struct RowTile {
  static constexpr int kBlockBytes = kTileRows / 8 * kCoreBytes;

  u32 address;

  // For products that sum over the columns, and over the rows.
  SMALT_INLINE Operand<kCoreBytes, kBlockBytes, false> by_rows() const { return {address}; }
  SMALT_INLINE Operand<kBlockBytes, kCoreBytes, true> by_columns() const { return {address}; }

  template <int K>
  SMALT_INLINE void store(const Packed<K>& values) const {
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
    const u32 own = address + warp_in_group() * 2 * kCoreBytes + lane() * 4;
    SMALT_UNROLL
    for (int i = 0; i < K / 4; ++i) {
      asm volatile("st.shared.u32 [%0], %1;" ::"r"(own + i / 2 * kBlockBytes + i % 2 * kCoreBytes),
                   "r"(values.pair[i])
                   : "memory");
    }
#endif
  }

  // This warp's rows of columns 16 * step to 16 * step + 15.
  SMALT_INLINE Packed<16> load(int step) const {
    Packed<16> values;
    load_cores<false>(values.pair, lane_row() + 2 * step * kBlockBytes);
    return values;
  }

 private:
  SMALT_INLINE u32 lane_row() const {
    return address + warp_in_group() * 2 * kCoreBytes + lane() % 16 * 16 +
           lane() / 16 * kBlockBytes;
  }
};

// The compiler does not know that products are asynchronous. These pin registers to a point in
// the program: use them before begin_products() and after await_products().
template <int N>
SMALT_INLINE void pin(Sums<N>& sums) {
  SMALT_UNROLL
  for (float& value : sums.value) asm volatile("" : "+f"(value)::"memory");
}
template <int K>
SMALT_INLINE void pin(Packed<K>& values) {
  SMALT_UNROLL
  for (u32& pair : values.pair) asm volatile("" : "+r"(pair)::"memory");
}

}  // namespace smalt::cuda

#ifdef SMALT_WGMMA
#include "backends/cuda/kernels/wgmma.hpp"
#else
#include "backends/cuda/kernels/mma_sync.hpp"
#endif

namespace smalt::cuda {

// sums = left * right over K, or += if Accumulate. `left` is Packed registers or an Operand.
// Call between begin_products() and commit_products().
template <class T, int K, bool Accumulate, int N, class Left, class Right>
SMALT_INLINE void multiply(Sums<N>& sums, const Left& left, Right right) {
  SMALT_UNROLL
  for (int k = 0; k < K; k += 16) {
    if constexpr (requires { left.pair; }) {
      multiply_step<T, N>(sums.value, &left.pair[k / 4], right.advanced(0, k), Accumulate || k > 0);
    } else {
      multiply_step<T, N>(sums.value, left.advanced(0, k), right.advanced(0, k),
                          Accumulate || k > 0);
    }
  }
}

}  // namespace smalt::cuda
