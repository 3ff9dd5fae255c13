// Coalesced loads and stores of one row for each lane of a warp.
//
// If each lane walked along its own row, an instruction would touch 32 cache lines and use a few
// bytes of each. So adjacent lanes take their rows in turn, together, and transpose in registers.
#pragma once

#include "smalt/kernel/target/cuda_warp.hpp"

namespace smalt::target {

// `row` is a lane's first element, or null if it has no row. Both functions return false, and do
// nothing, where the lanes would gain nothing by sharing or are not all there. Since lanes touch
// each other's rows, __syncwarp orders this with what each does to its own, before and after.
template <class T, int Count>
class WarpRows {
 public:
  static SMALT_INLINE bool load(const T* row, i64 stride, float* values) {
    if (!can_share(stride)) return false;
    // Lanes without a row read another's, and drop it.
    const u32 present = __ballot_sync(~0U, row != nullptr);
    if (present == 0) return false;
    const T* const spare = of_lane<32>(row, __ffs(present) - 1);
    const T* const from = row != nullptr ? row : spare;
    __syncwarp();
    if (has_vectors(from)) {
      load_as<4, 4>(from, values);
    } else {
      load_as<8, 1>(from, values);
    }
    __syncwarp();
    SMALT_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = row != nullptr ? values[i] : 0;
    return true;
  }

  static SMALT_INLINE bool store(T* row, i64 stride, const float* values) {
    if (!can_share(stride)) return false;
    __syncwarp();
    if (has_vectors(row)) {
      store_as<4, 4>(row, values);
    } else {
      store_as<8, 1>(row, values);
    }
    __syncwarp();
    return true;
  }

 private:
  template <int Width>
  struct alignas(Width * sizeof(T)) Vector {
    T value[Width];
  };

  // Rows pass once, and in the L1 cache they would displace what does not, such as a network's
  // weights.
  template <int Width>
  static SMALT_INLINE Vector<Width> read(const T* from) {
#if __CUDA_ARCH__ >= 700
    if constexpr (sizeof(Vector<Width>) == 16) {
      uint4 words;
      asm volatile("ld.L1::evict_first.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "l"(from));
      return bit_cast<Vector<Width>>(words);
    }
#endif
    return *reinterpret_cast<const Vector<Width>*>(from);
  }
  template <int Width>
  static SMALT_INLINE void write(T* to, const Vector<Width>& piece) {
#if __CUDA_ARCH__ >= 700
    if constexpr (sizeof piece == 16) {
      const auto words = bit_cast<uint4>(piece);
      asm volatile("st.L1::evict_first.v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(words.x), "r"(words.y),
                   "r"(words.z), "r"(words.w), "l"(to));
      return;
    }
#endif
    *reinterpret_cast<Vector<Width>*>(to) = piece;
  }

  static SMALT_INLINE bool can_share(i64 stride) {
    return Count > 4 && __activemask() == ~0U && __all_sync(~0U, stride == 1) != 0;
  }

  static SMALT_INLINE bool has_vectors(const T* row) {
    return Count % 4 == 0 && __all_sync(~0U, reinterpret_cast<u64>(row) % sizeof(Vector<4>) == 0);
  }

  template <int Lanes, class Pointer>
  static SMALT_INLINE Pointer of_lane(Pointer row, int lane) {
    return reinterpret_cast<Pointer>(__shfl_sync(~0U, reinterpret_cast<u64>(row), lane, Lanes));
  }

  // Of each block of Lanes x Width columns, lane t reads Width columns, in all of the Lanes rows.
  template <int Lanes, int Width>
  static SMALT_INLINE void load_as(const T* row, float* values) {
    const int own = threadIdx.x % Lanes * Width;
    const T* rows[Lanes];
    SMALT_UNROLL
    for (int r = 0; r < Lanes; ++r) rows[r] = of_lane<Lanes>(row, r);
    // No load depends on a condition, and all come first, so that they are in flight together.
    constexpr int kBlock = Lanes * Width;
    Vector<Width> blocks[ceil_div(Count, kBlock)][Lanes];
    SMALT_UNROLL
    for (int first = 0; first < Count; first += kBlock) {
      const int column = first + kBlock <= Count ? first + own : min(first + own, Count - Width);
      SMALT_UNROLL
      for (int r = 0; r < Lanes; ++r) {
        blocks[first / kBlock][r] = read<Width>(rows[r] + column);
      }
    }
    SMALT_UNROLL
    for (int first = 0; first < Count; first += kBlock) {
      const Vector<Width>* const pieces = blocks[first / kBlock];
      SMALT_UNROLL
      for (int i = 0; i < Width; ++i) {
        float column[Lanes];
        SMALT_UNROLL
        for (int r = 0; r < Lanes; ++r) column[r] = static_cast<float>(pieces[r].value[i]);
        transpose_among_lanes(column);
        SMALT_UNROLL
        for (int t = 0; t < Lanes; ++t) {
          if (first + t * Width < Count) values[first + t * Width + i] = column[t];
        }
      }
    }
  }

  // The same steps in reverse.
  template <int Lanes, int Width>
  static SMALT_INLINE void store_as(T* row, const float* values) {
    const int own = threadIdx.x % Lanes * Width;
    T* rows[Lanes];
    SMALT_UNROLL
    for (int r = 0; r < Lanes; ++r) rows[r] = of_lane<Lanes>(row, r);
    SMALT_UNROLL
    for (int first = 0; first < Count; first += Lanes * Width) {
      Vector<Width> pieces[Lanes];
      SMALT_UNROLL
      for (int i = 0; i < Width; ++i) {
        float column[Lanes];
        SMALT_UNROLL
        for (int t = 0; t < Lanes; ++t) {
          column[t] = first + t * Width < Count ? values[first + t * Width + i] : 0;
        }
        transpose_among_lanes(column);
        SMALT_UNROLL
        for (int r = 0; r < Lanes; ++r) pieces[r].value[i] = static_cast<T>(column[r]);
      }
      SMALT_UNROLL
      for (int r = 0; r < Lanes; ++r) {
        if (rows[r] == nullptr || first + own >= Count) continue;
        write(rows[r] + first + own, pieces[r]);
      }
    }
  }
};

}  // namespace smalt::target
