// AMX's eight tile registers, each of 16 x 16 words. The AVX-512 library has the instructions. The
// others imitate them, so that any machine can test the kernels that are written over this type.
#pragma once

#include <cstring>

#include "backends/cpu/linalg/matrix_unit.hpp"
#include "backends/cpu/simd/vector.hpp"
#include "smalt/kernel.hpp"

namespace smalt::cpu {

inline constexpr int kTileSide = 16;

// Pitches count words. Only a thread that holds a TileScope may use them.
class Tiles {
 public:
#ifdef __AVX512F__
  // Assembly needs no compiler option, and unlike GCC's intrinsics it declares its use of memory.
  template <int Tile>
  SMALT_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
  }
  template <int Tile>
  SMALT_INLINE void load(const float* from, i64 pitch) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" ::"n"(Tile), "r"(from), "r"(pitch) : "memory");
  }
  template <int Tile>
  SMALT_INLINE void store(float* to, i64 pitch) const {
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" ::"n"(Tile), "r"(to), "r"(pitch) : "memory");
  }
  template <int Sums, int Left, int Right>
  SMALT_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Left), "n"(Right));
  }
#else
  template <int Tile>
  void clear() {
    tiles_[Tile] = {};
  }
  template <int Tile>
  void load(const float* from, i64 pitch) {
    for (int row = 0; row < kTileSide; ++row) {
      std::memcpy(tiles_[Tile].words[row], from + row * pitch, sizeof(Row));
    }
  }
  template <int Tile>
  void store(float* to, i64 pitch) const {
    for (int row = 0; row < kTileSide; ++row) {
      std::memcpy(to + row * pitch, tiles_[Tile].words[row], sizeof(Row));
    }
  }
  // Sums, which are floats, += Left * Right, whose words are pairs of bfloat16 values along K.
  // Subnormal numbers are read and written as zeros.
  template <int Sums, int Left, int Right>
  void multiply_add() {
    add_product(tiles_[Sums], tiles_[Left], tiles_[Right]);
  }

 private:
  using Row = float[kTileSide];
  struct Register {
    Row words[kTileSide];
  };

  static float flushed(float x) { return abs(x) < 0x1p-126F ? 0.F : x; }
  static float low(float pair) { return flushed(bit_cast<float>(bit_cast<u32>(pair) << 16)); }
  static float high(float pair) {
    return flushed(bit_cast<float>(bit_cast<u32>(pair) >> 16 << 16));
  }

  __attribute__((noinline)) static void add_product(Register& sums, const Register& left,
                                                    const Register& right) {
    for (int row = 0; row < kTileSide; ++row) {
      Row dots = {};
      for (int k = 0; k < kTileSide; ++k) {
        const float a = left.words[row][k];
        const Row& b = right.words[k];
        SMALT_VECTOR_LOOP
        for (int j = 0; j < kTileSide; ++j) dots[j] += low(a) * low(b[j]) + high(a) * high(b[j]);
      }
      for (int j = 0; j < kTileSide; ++j) {
        sums.words[row][j] = flushed(flushed(sums.words[row][j]) + dots[j]);
      }
    }
  }

  Register tiles_[8];
#endif
};

// Gives the thread's tiles their shape, if `unit` is that one, and releases them so that a switch
// of threads need not save them. Other libraries reshape them, so do not call out within a scope,
// not even to check_interrupt().
class TileScope {
 public:
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;

#ifdef __AVX512F__
  explicit TileScope(MatrixUnit unit) : holds_(unit == MatrixUnit::tiles) {
    struct alignas(64) Config {
      u8 palette = 1;
      u8 reserved[15] = {};
      u16 row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      u8 rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    if (holds_) asm volatile("ldtilecfg %0" ::"m"(kConfig));
  }
  ~TileScope() {
    if (holds_) asm volatile("tilerelease");
  }

 private:
  bool holds_;
#else
  explicit TileScope(MatrixUnit /*unit*/) {}
#endif
};

}  // namespace smalt::cpu
