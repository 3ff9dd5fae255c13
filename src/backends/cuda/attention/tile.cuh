// Attention's tiles of 64 rows, on their way from device memory to shared memory and back.
#pragma once

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

// Makes the whole block's copies visible to its GEMMs.
SMALT_INLINE void await_copies() {
  await_own_copies();
  fence_async_proxy();
  __syncthreads();
}

inline constexpr int kPanelBytes = kTileRows * 128;

// As an SmemDescriptor, for wgmma's swizzle of 128 bytes.
template <bool Transposed>
struct SwizzledDescriptor {
  static constexpr bool kTransposed = Transposed;

  u32 address;

  SMALT_INLINE SwizzledDescriptor advanced(int outer, int inner) const {
    const int row = Transposed ? inner : outer;
    const int column = Transposed ? outer : inner;
    return {address + column / 64 * kPanelBytes + row * 128 + column % 64 * 2};
  }
  // The leading offset is from panel to panel, and the stride from 8 rows to the next.
  SMALT_INLINE u64 encoded() const {
    constexpr u64 kSwizzle = u64{1} << 62;
    return kSwizzle | u64{8 * 128 >> 4} << 32 | ((address >> 4) + (kPanelBytes >> 4 << 16));
  }
};

// Panels of 64 columns, each starting on 1 KiB. A row of a panel is one line of shared memory, as
// copies need for their full speed. Its 16-byte pieces are permuted by the row's number, so that
// those of a column lie in different banks.
template <int Columns>
struct SwizzledTile {
  u32 address;

  SMALT_INLINE u32 piece_at(u32 row, u32 column) const {
    return address + column / 64 * kPanelBytes + row * 128 + ((column / 8 ^ row) % 8) * 16;
  }

  // 16 x 16 values, in four core matrices by columns, each of which may be transposed.
  template <bool Transposed>
  SMALT_INLINE Fragment<16> square(int row, int column) const {
    Fragment<16> values;
    ldmatrix_x4<Transposed>(values.pair, piece_at(row + lane() % 16, column + lane() / 16 * 8));
    return values;
  }

  // The whole block starts to copy the part of an aligned matrix from (top, left) on. What the
  // matrix does not cover becomes zero.
  template <int Threads>
  SMALT_INLINE void load(const Matrix& from, int top, int left = 0) const {
    for_each_piece<Threads>(from, top, left, [&](u32 to, int row, int column, int count) {
      const u16* const first = static_cast<const u16*>(from.data);
      copy_piece(to, count > 0 ? first + row * from.row_stride + column : first, 2 * count);
    });
  }

  // The same for any strides. It waits for each value.
  template <int Threads>
  __attribute__((noinline)) void load_unaligned(Matrix from, int top, int left) const {
    for_each_piece<Threads>(from, top, left, [&](u32 to, int row, int column, int count) {
      u16 values[8];
      SMALT_UNROLL
      for (int i = 0; i < 8; ++i) {
        values[i] = i < count ? from.values<const u16>()[from.offset(row, column + i)] : 0;
      }
      *static_cast<uint4*>(__cvta_shared_to_generic(to)) = bit_cast<uint4>(values);
    });
  }

 private:
  template <int Threads, class Visit>
  SMALT_INLINE void for_each_piece(const Matrix& from, int top, int left,
                                   const Visit& visit) const {
    constexpr u32 kAcross = Columns / 8;
    constexpr u32 kPieces = kTileRows * kAcross;
    SMALT_UNROLL
    for (u32 first = 0; first < kPieces; first += Threads) {
      const u32 piece = first + threadIdx.x % Threads;
      if (kPieces % Threads != 0 && piece >= kPieces) break;
      const int row = top + piece / kAcross;
      const int column = left + piece % kAcross * 8;
      const int count = clamp(static_cast<int>(from.columns) - column, 0, 8);
      visit(piece_at(piece / kAcross, piece % kAcross * 8), row, column,
            row < static_cast<int>(from.rows) ? count : 0);
    }
  }
};

#ifdef SMALT_WGMMA

// sums = left * right^T, and sums += left * right. Call them as warpgroup_gemm.
template <class T, int K>
SMALT_INLINE void gemm_of_rows(Accumulator<kTileRows>& sums, SwizzledTile<K> left,
                               SwizzledTile<K> right) {
  warpgroup_gemm<T, K, false>(sums, SwizzledDescriptor<false>{left.address},
                              SwizzledDescriptor<false>{right.address});
}
template <class T, int N>
SMALT_INLINE void add_gemm(Accumulator<N>& sums, const Fragment<kTileRows>& left,
                           SwizzledTile<N> right) {
  warpgroup_gemm<T, kTileRows, true>(sums, left, SwizzledDescriptor<true>{right.address});
}

#else

template <class T, int K>
SMALT_INLINE void gemm_of_rows(Accumulator<kTileRows>& sums, SwizzledTile<K> left,
                               SwizzledTile<K> right) {
  sums = {};
  SMALT_UNROLL
  for (int k = 0; k < K; k += 16) {
    const Fragment<16> a = left.template square<false>(16 * warp_in_warpgroup(), k);
    SMALT_UNROLL
    for (int n = 0; n < kTileRows; n += 16) {
      const Fragment<16> b = right.template square<false>(n, k);
      const u32 by_rows[4] = {b.pair[0], b.pair[2], b.pair[1], b.pair[3]};
      mma_m16n8k16<T>(sums.value + n / 2, a.pair, by_rows);
      mma_m16n8k16<T>(sums.value + n / 2 + 4, a.pair, by_rows + 2);
    }
  }
}
template <class T, int N>
SMALT_INLINE void add_gemm(Accumulator<N>& sums, const Fragment<kTileRows>& left,
                           SwizzledTile<N> right) {
  SMALT_UNROLL
  for (int k = 0; k < kTileRows; k += 16) {
    SMALT_UNROLL
    for (int n = 0; n < N; n += 16) {
      const Fragment<16> b = right.template square<true>(k, n);
      mma_m16n8k16<T>(sums.value + n / 2, left.pair + k / 4, b.pair);
      mma_m16n8k16<T>(sums.value + n / 2 + 4, left.pair + k / 4, b.pair + 2);
    }
  }
}

#endif

// Within a tile, the row and the column of value `i` of this thread's part of an Accumulator.
SMALT_INLINE int accumulator_row(int i) {
  return 16 * warp_in_warpgroup() + lane() / 4 + i / 2 % 2 * 8;
}
SMALT_INLINE int accumulator_column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

template <class T, int N>
SMALT_INLINE Fragment<N> rounded(const Accumulator<N>& sums) {
  Fragment<N> values;
  SMALT_UNROLL
  for (int i = 0; i < N / 4; ++i)
    values.pair[i] = pack<T>(sums.value[2 * i], sums.value[2 * i + 1]);
  return values;
}

// Writes the rows from `top` on, the upper and the lower each times its factor, 16 bytes at a time.
template <class T, int N>
SMALT_INLINE void store_tile(const Matrix& to, int top, const Accumulator<N>& sums, float upper,
                             float lower) {
  const int row = top + accumulator_row(2 * lane());
  SMALT_UNROLL
  for (int first = 0; first < N; first += 16) {
    u32 pairs[4];
    SMALT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 == 0 ? upper : lower;
      const float* const two = sums.value + first / 2 + 2 * i;
      pairs[i] = pack<T>(two[0] * factor, two[1] * factor);
    }
    target::transpose_among_lanes(pairs);
    const int column = first + lane() % 4 / 2 * 8;
    if (row < to.rows && column < to.columns) {
      *reinterpret_cast<uint4*>(static_cast<T*>(to.data) + row * to.row_stride + column) =
          bit_cast<uint4>(pairs);
    }
  }
}

}  // namespace smalt::cuda
