// A group's product of matrices in any form: it rounds panels of them into the scratchpad, and
// multiplies those on tiles.
#pragma once

#include "backends/sycl/linalg/product.hpp"
#include "kernels/nn/range.hpp"

namespace smalt::intel {

// Each value enters a product as the sum of so many of this type. Two bfloat16s have more than
// float16's precision, three have float32's, and both have float32's range.
struct Split {
  DType type;
  int parts;

  // With three parts, the five small products have sums of their own. Added to the large sums, each
  // would cost those one more rounding.
  constexpr int sums() const { return parts == 3 ? 2 : 1; }

  static constexpr Split with_digits_of(DType precision) {
    return {DType::bfloat16, precision == DType::float32 ? 3 : 2};
  }
};

// A block is a square of the result. Each sub-group keeps one tile of its sums.
struct Block {
  static constexpr int kSide = 64;
  static constexpr int kDepth = 32;  // Of a panel.
  static constexpr int kPanel = kSide * kDepth;

  static constexpr int group_size(Split split) { return split.sums() * kSide / kTileRows * kSide; }
  // The left panel's parts, then the right one's. The sums take their place in the end.
  static constexpr int scratch_values(Split split) { return 4 * split.sums() * kPanel; }
  static constexpr i64 scratch_bytes(Split split) { return scratch_values(split) * i64{2}; }
};

// Up to Block::kSide rows of a left operand, or of a right one's transpose. The values are given
// the digits of `precision`.
struct Panels {
  Matrix values;
  DType precision = DType::float32;

  // Those of a whole operand that begin at row `first`.
  SMALT_INLINE Panels from(i64 first) const {
    return {values.row_range(first, min(values.rows - first, i64{Block::kSide})), precision};
  }
};

template <class Unit>
class BlockProduct : Block {
 public:
  SMALT_INLINE BlockProduct(Group& group, Split split)
      : group_(group), split_(split), memory_(group.scratch<u16>(scratch_values(split))) {}

  // Calls deliver(row, column, sum) for each element of left x right^T. Ends in a barrier.
  template <class Deliver>
  SMALT_INLINE void run(const Panels& left, const Panels& right, const Deliver& deliver) const {
    using Own = Tile<Unit, Space::scratch, Space::scratch>;
    const Strips<u16> a{memory_.data(), kSide};
    const Pairs b{memory_.data() + split_.parts * kPanel, kDepth};
    const Strips<float> sums{memory_.as<float>().data(), kSide};
    const int top = Own::sub_group() % (kSide / kTileRows) * kTileRows;
    const int place = Own::sub_group() / (kSide / kTileRows) * Unit::kLanes;  // Among the sums.
    const int side = place % kSide;
    const bool has_tile = top < left.values.rows && side < right.values.rows;

    Own tile;
    for (i64 first = 0; first < left.values.columns; first += kDepth) {
      const int depth = static_cast<int>(min(left.values.columns - first, i64{kDepth}));
      fill(left, first, [&](int i, int k) { return a.at(i, k); });
      fill(right, first, [&](int i, int k) { return b.at(k, i); });
      group_.barrier();
      // A product of parts that is below the last part's precision is left out.
      for (int i = 0; i < (has_tile ? split_.parts : 0); ++i) {
        for (int j = 0; i + j < split_.parts; ++j) {
          if (split_.sums() == 2 && (i + j > 0) != (place >= kSide)) continue;
          for (int step = 0; step < depth; step += kStrip) {
            tile.add(split_.type, a.at(top, step) + i * kPanel, b.at(step, side) + j * kPanel);
          }
        }
      }
      group_.barrier();
    }
    tile.store(sums.at(top, place));
    group_.barrier();
    for (const int cell : group_.each(static_cast<int>(left.values.rows) * kSide)) {
      const int row = cell / kSide;
      const int column = cell % kSide;
      if (column >= right.values.rows) continue;
      const float sum = *sums.at(row, column);
      deliver(row, column, split_.sums() == 2 ? sum + *sums.at(row, kSide + column) : sum);
    }
    group_.barrier();
  }

 private:
  // Splits kDepth columns from `first`, padded with zeros.
  template <class Place>
  SMALT_INLINE void fill(const Panels& source, i64 first, const Place& place) const {
    constexpr float kLargestPart = 0x1.fep127F;  // Rounding a larger value could overflow.
    const Matrix& values = source.values;
    const bool along_rows = values.column_stride == 1;  // Neighbours read neighbouring values.
    for (const int cell : group_.each(kPanel)) {
      const int i = along_rows ? cell / kDepth : cell % kSide;
      const int k = along_rows ? cell % kDepth : cell / kSide;
      const bool inside = i < values.rows && first + k < values.columns;
      float rest = inside ? nn::round_digits(source.precision, values.load(i, first + k)) : 0.F;
      u16* to = place(i, k);
      for (int part = 1; part < split_.parts; ++part, to += kPanel) {
        const BFloat16 leading(clamp(rest, -kLargestPart, kLargestPart));
        *to = leading.bits;
        rest -= leading;
      }
      *to = narrow(split_.type, rest);
    }
  }

  const Group& group_;
  Split split_;
  View<u16> memory_;
};

}  // namespace smalt::intel
