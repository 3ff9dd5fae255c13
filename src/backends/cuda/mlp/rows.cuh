// Moving a warpgroup's 64 rows of the caller's matrices straight between device memory and the
// registers of a Fragment or Accumulator, without staging them in shared memory.
#pragma once

#include "backends/cuda/mlp/plan.cuh"
#include "backends/cuda/ptx/quick_float.cuh"
#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

template <DType Type>
struct Storage {
  using type = float;
};
template <>
struct Storage<DType::float16> {
  using type = Half;
};
template <>
struct Storage<DType::bfloat16> {
  using type = BFloat16;
};

inline constexpr u32 kTwoNans = ~0U;  // In either 16-bit type.

// `volatile` makes the compiler read the special register at each use. It would otherwise keep the
// value for the whole launch, in a register that the kernel cannot spare.
SMALT_INLINE u32 thread_in_warpgroup() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % kWarpgroupSize;
}

// For a hidden layer, where both are then rounded to 16 bits.
SMALT_INLINE nn::Dual<float> activate_quickly(nn::Activation kind, float x) {
  const nn::Dual<QuickFloat> y = nn::activate_with_slope(kind, QuickFloat(x));
  return {primal(y.value), primal(y.slope)};
}

// 1 / power, for a power of two, by negating its exponent. A division would be a subroutine call,
// which takes registers.
SMALT_INLINE float reciprocal(float power) {
  return bit_cast<float>(0x7f000000U - bit_cast<u32>(power));
}

// The greatest power of two that is at most `x`, which is not negative.
SMALT_INLINE float power_below(float x) { return bit_cast<float>(bit_cast<u32>(x) & 0x7f800000U); }

// Over the four lanes that share a row.
SMALT_INLINE float largest_in_quad(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0U, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0U, x, 2));
}

// A warpgroup prefetches a whole tile into the L2 cache. On Hopper, one thread asks the TMA for it.
template <int Bytes>
SMALT_INLINE void prefetch_tile(const void* start) {
  const int thread = threadIdx.x % kWarpgroupSize;
#ifdef SMALT_WGMMA
  if (thread == 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "n"(Bytes));
#else
  SMALT_UNROLL
  for (int offset = 0; offset < Bytes; offset += 64 * kWarpgroupSize) {
    if (offset + 64 * thread < Bytes) {
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(start) + offset + 64 * thread));
    }
  }
#endif
}

// One thread's part of the tile of `matrix` that starts at `first_row`, padded to N columns. Its
// elements are numbered as an Accumulator<N>'s values are, but lie in runs of `Run` adjacent
// columns; see MatrixFormat::run.
template <MatrixFormat Format, int N, int Run>
class Rows {
  using Element = typename Storage<Format.dtype>::type;
  // Rows have an odd number of 16-bit elements, so every other one starts in the middle of a word.
  static constexpr bool kStaggered = Format.paired() && Format.columns % 2 == 1;
  static constexpr int kVector = Format.aligned ? min(Run, int{16 / sizeof(Element)})
                                 : Format.paired() && !kStaggered ? 2
                                                                  : 1;

  struct alignas(kVector * sizeof(Element)) Vector {
    Element element[kVector];
  };

 public:
  SMALT_INLINE Rows(const Matrix& matrix, int first_row) : matrix_(matrix) {
    const int rows = matrix.rows;
    const int upper = first_row + row_in_tile();
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      present_[half] = upper + 8 * half < rows;
      // Rows past the end read the last one, so that loads need no branch.
      row_[half] =
          static_cast<Element*>(matrix.data) +
          min(upper + 8 * half, rows - 1) *
              (Format.dense ? i64{Format.columns} : matrix.row_stride) +
          (Format.unit_stride ? lane() : thread_in_warpgroup()) % 4 * Run * column_stride();
    }
  }

  // Whether element i is in the matrix, and not padding. For most i this is a constant.
  static SMALT_INLINE bool has_column(int i) {
    const int least = first_column(i);
    return least + 3 * Run < Format.columns ||
           (least < Format.columns && least + lane() % 4 * Run < Format.columns);
  }
  SMALT_INLINE bool has_row(int i) const { return present_[i / 2 % 2]; }

  using Elements = Element[N / 2];

  // Issues the loads; call arrange() before using the elements. If the matrix is read only Once,
  // they are streaming loads, whose lines the cache evicts first.
  template <bool Once>
  SMALT_INLINE void load(Elements& elements) const {
    if constexpr (kStaggered) {
      load_words<Once>(elements);
    } else {
      for_each_vector([&](int i, const Vector* address) {
        Vector vector{};
        if (has_column(i)) vector = bit_cast<Vector>(read<Once, Word>(address));
        SMALT_UNROLL
        for (int e = 0; e < kVector; ++e) elements[element_of(i, e)] = vector.element[e];
      });
    }
  }

  // Shifts staggered rows into place. Others need nothing.
  SMALT_INLINE void arrange(Elements& elements) const {
    if constexpr (kStaggered) {
      SMALT_UNROLL
      for (int i = 0; i < N / 2; i += 2) {
        if (first_column(i) >= Format.columns) continue;
        // The word after a lane's is the next lane's, or the first lane's of the next 8 columns.
        const u32 own = pair_at(elements, i);
        const u32 later = i + 4 < N / 2 ? pair_at(elements, i + 4) : 0;
        const u32 next = __shfl_sync(~0U, lane() % 4 == 0 ? later : own, lane() + 1, 4);
        set_pair(elements, i, __funnelshift_r(own, next, 16 * stagger(i)));
      }
    }
  }

  // Rounds the values to the matrix's type, and stores those that are not padding.
  SMALT_INLINE void store(const Accumulator<N>& values) const {
    for_each_vector([&](int i, Vector* address) {
      Vector vector;
      if constexpr (sizeof(Element) == 2 && kVector > 1) {
        u32 pairs[kVector / 2];
        SMALT_UNROLL
        for (int e = 0; e < kVector; e += 2) {
          const int at = element_of(i, e);
          pairs[e / 2] = pack<Element>(values.value[at], values.value[at + 1]);
        }
        vector = bit_cast<Vector>(pairs);
      } else {
        SMALT_UNROLL
        for (int e = 0; e < kVector; ++e)
          vector.element[e] = Element(values.value[element_of(i, e)]);
      }
      if (has_column(i) && has_row(i)) *reinterpret_cast<Word*>(address) = bit_cast<Word>(vector);
    });
  }

  static SMALT_INLINE void prefetch(const Matrix& matrix, int first_row) {
    constexpr int kBytes = kTileRows * Format.columns * sizeof(Element);
    if (!Format.dense || first_row + kTileRows > static_cast<int>(matrix.rows)) return;
    const u8* start = static_cast<const u8*>(matrix.data) + first_row * i64{kBytes / kTileRows};
    prefetch_tile<kBytes>(start);
  }

 private:
  static SMALT_INLINE int row_in_tile() {
    const u32 thread = thread_in_warpgroup();
    return thread / 32 * 16 + thread % 32 / 4;
  }

  static SMALT_INLINE auto word() {
    if constexpr (sizeof(Vector) == 16) return uint4{};
    if constexpr (sizeof(Vector) == 8) return uint2{};
    if constexpr (sizeof(Vector) == 4) return u32{};
    if constexpr (sizeof(Vector) == 2) return u16{};
  }
  using Word = decltype(word());

  template <bool Once, class Bits>
  static SMALT_INLINE Bits read(const void* address) {
    const Bits* bits = static_cast<const Bits*>(address);
    return Once ? __ldcs(bits) : __ldca(bits);
  }

  // How many elements into a word element i's row starts.
  SMALT_INLINE int stagger(int i) const { return reinterpret_cast<u64>(row_[i / 2 % 2]) / 2 % 2; }

  // Each pair gets the aligned word that holds its first element. An even row ends in half a word,
  // whose other half may lie outside the array.
  template <bool Once>
  SMALT_INLINE void load_words(Elements& elements) const {
    static_assert(Run == 2);
    SMALT_UNROLL
    for (int i = 0; i < N / 2; i += 2) {
      const Element* word = row_[i / 2 % 2] - stagger(i) + first_column(i);
      u32 pair = 0;
      if (has_column(i + 1) || (has_column(i) && stagger(i) == 1)) {
        pair = read<Once, u32>(word);
      } else if (has_column(i)) {
        pair = read<Once, u16>(word);
      }
      set_pair(elements, i, pair);
    }
  }

  static SMALT_INLINE u32 pair_at(const Elements& elements, int i) {
    return elements[i].bits | u32{elements[i + 1].bits} << 16;
  }
  static SMALT_INLINE void set_pair(Elements& elements, int i, u32 pair) {
    elements[i].bits = static_cast<u16>(pair);
    elements[i + 1].bits = static_cast<u16>(pair >> 16);
  }

  // Element i's column in a quad's first lane.
  static constexpr int first_column(int i) { return memory_column(i / 4 * 8 + i % 2, Run); }
  // The element that lies e columns after element i.
  static constexpr int element_of(int i, int e) { return i + e / 2 * 4 + e % 2; }

  SMALT_INLINE i64 column_stride() const { return Format.unit_stride ? 1 : matrix_.column_stride; }

  template <class Visit>
  SMALT_INLINE void for_each_vector(const Visit& visit) const {
    SMALT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      if (first_column(i) % kVector != 0) continue;
      visit(i, reinterpret_cast<Vector*>(row_[i / 2 % 2] + first_column(i) * column_stride()));
    }
  }

  const Matrix& matrix_;
  Element* row_[2];
  bool present_[2];
};

}  // namespace smalt::cuda
