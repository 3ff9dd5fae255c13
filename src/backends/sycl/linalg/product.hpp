// A group's product of 16-bit matrices, on which all the tuned kernels are built.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::intel {

inline constexpr int kStrip = 16;  // Columns. Also the depth of one matrix instruction.
inline constexpr int kTileRows = 32;
inline constexpr int kMostSubGroups = 16;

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

// The units that can multiply tiles. Each works at one sub-group size.

// The vector engines' fused multiply-add, which every device has.
template <int Lanes>
struct Fma {
  static constexpr int kLanes = Lanes;
  static constexpr const char* kVariant = "sub-group";
};

// joint_matrix, on a device that lists both float16 and bfloat16.
template <int Lanes>
struct Xmx {
  static constexpr int kLanes = Lanes;
  static constexpr const char* kVariant = "xmx";
};

// joint_matrix, on one that lists bfloat16 alone. SYCL refuses a whole kernel that names a type
// which the device lacks, so this unit makes each float16 product from bfloat16 ones.
struct Amx {
  static constexpr int kLanes = 16;
  static constexpr const char* kVariant = "amx";
  static constexpr int kTerms = 4;

  // A float16 is exactly a high bfloat16 plus a low one of the same sign. Term t of a product takes
  // the left value's low part if bit 0 of t is set, and the right one's if bit 1 is. Infinity and
  // NaN enter term 0 alone, since another term might multiply them by a low part that is zero.
  static SMALT_INLINE u16 part(u16 half, int term, bool is_low) {
    const float value = bit_cast<Half>(half);
    const float high = bit_cast<float>(bit_cast<u32>(value) & 0xffff0000U);
    const float unusual = term == 0 ? value : 0.F;
    return BFloat16(!is_finite(value) ? unusual : is_low ? value - high : high).bits;
  }
};

// A sub-group's kTileRows x Unit::kLanes sums, zero at first. tile.hpp has one for each unit. A
// sub-group has one at a time.
//
//   add(precision, left, right)  adds one strip's product, given the operands' corners
//   store(sums)                  writes them to a strip in the scratchpad
template <class Unit, Space Left, Space Right>
class Tile;

// A group of such a kernel has at most kMostSubGroups sub-groups of 16.
template <class Unit>
struct TileKernel {
  static constexpr int kSubGroupSize = Unit::kLanes;
  static constexpr const char* kVariant = Unit::kVariant;
};

struct Factors {
  DType precision;
  Strips<u16> left;
  Pairs right;  // Its rows are the depth.
};

// sums = left x right, for a multiple of kTileRows rows and of kStrip columns. Ends in a barrier.
template <class Unit, Space Left, Space Right = Space::global>
SMALT_INLINE void multiply(const Group& group, const Factors& factors, int rows, int columns,
                           Strips<float> sums) {
  using Own = Tile<Unit, Left, Right>;
  constexpr int kLanes = Unit::kLanes;
  const int down = rows / kTileRows;
  const int first = Own::sub_group();
  for (const int task : Range(first, down * (columns / kLanes), group.size() / kLanes)) {
    const int row = task % down * kTileRows;
    const int column = task / down * kLanes;
    Own tile;
    for (int step = 0; step < factors.right.rows; step += kStrip) {
      tile.add(factors.precision, factors.left.at(row, step), factors.right.at(step, column));
    }
    tile.store(sums.at(row, column));
  }
  group.barrier();
}

}  // namespace smalt::intel
