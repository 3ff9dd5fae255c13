// A group's product of 16-bit matrices, on which all the tuned kernels are built.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::intel {

inline constexpr int kStrip = 16;  // Columns. Also the depth of one matrix instruction.
inline constexpr int kTileRows = 32;

// A matrix as row-major strips, one after another, so that every tile is contiguous. Left operands
// and sums have this form.
template <class T>
struct Strips {
  T* values;
  int rows;

  SMALT_INLINE T* at(int row, int column) const {
    return values + (u32(column) / kStrip * rows + row) * kStrip + u32(column) % kStrip;
  }
};

// A right operand: strips in which each two rows are interleaved, as XMX units want them.
struct Pairs {
  u16* values;
  int rows;

  SMALT_INLINE u16* at(int row, int column) const {
    return values + (u32(column) / kStrip * rows + (row & ~1)) * kStrip + u32(column) % kStrip * 2 +
           (row & 1);
  }
};

// `precision` is float16 or bfloat16.
SMALT_INLINE u16 narrow(DType precision, float value) {
  return precision == DType::float16 ? Half(value).bits : BFloat16(value).bits;
}

// Where an operand lies. Left to find out as it runs, a GPU would branch at every load.
enum class Space : u8 { scratch, global };

// A sub-group's kTileRows x Lanes sums, zero at first. tile.hpp has both implementations.
//
//   add(precision, left, right)  adds one strip's product, given the operands' corners
//   store(sums)                  writes them to a strip in the scratchpad
template <int Lanes, bool Xmx, Space Left, Space Right>
class Tile;

template <int Lanes, bool Xmx>
struct TileKernel {
  static constexpr int kSubGroupSize = Lanes;
  static constexpr const char* kVariant = Xmx ? "xmx" : "sub-group";
};

struct Factors {
  DType precision;
  Strips<u16> left;
  Pairs right;  // Its rows are the depth.
};

// sums = left x right, for a multiple of kTileRows rows and of kStrip columns. Ends in a barrier.
template <int Lanes, bool Xmx, Space Left, Space Right = Space::global>
SMALT_INLINE void multiply(const Group& group, const Factors& factors, int rows, int columns,
                           Strips<float> sums) {
  using Own = Tile<Lanes, Xmx, Left, Right>;
  const int down = rows / kTileRows;
  const int first = Own::sub_group();
  for (const int task : Range(first, down * (columns / Lanes), group.size() / Lanes)) {
    const int row = task % down * kTileRows;
    const int column = task / down * Lanes;
    Own tile;
    for (int step = 0; step < factors.right.rows; step += kStrip) {
      tile.add(factors.precision, factors.left.at(row, step), factors.right.at(step, column));
    }
    tile.store(sums.at(row, column));
  }
  group.barrier();
}

}  // namespace smalt::intel
