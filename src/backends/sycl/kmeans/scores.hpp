// The float16 copies of rows and centres as tiles' operands, and their product: the filters'
// scores.
#pragma once

#include "backends/sycl/linalg/product.hpp"
#include "kernels/kmeans/half_copy.hpp"

namespace smalt::intel {

// Each kPoints points are the Strips of a left operand.
struct PointLayout {
  static constexpr int kPoints = 128;

  static SMALT_INLINE i64 block(i64 point, int block, int blocks) {
    return ((point / kPoints * blocks + block) / 2 * kPoints + point % kPoints) * 2 + block % 2;
  }
};

template <class T>
using RoundPoints = kmeans::RoundToHalves<T, kmeans::Solo, PointLayout>;

template <class T>
SMALT_INLINE Matrix as_matrix(const kmeans::Centres<T>& centres) {
  return Matrix::row_major(centres.values.data(), centres.count, centres.columns);
}

// Makes the rounded centres a right operand.
struct PairCentres {
  static constexpr const char* kVariant = "tiled";

  View<const kmeans::HalfBlock> centres;
  View<u16> pairs;
  int depth;

  void operator()(Group& group) const {
    constexpr int kColumns = kmeans::HalfBlock::kColumns;
    const int blocks = depth / kColumns;
    for (const i64 item : group.items(centres.size())) {
      const i64 centre = item / blocks;
      const auto block = static_cast<int>(item % blocks);
      const kmeans::HalfBlock source = centres[PointLayout::block(centre, block, blocks)];
      const Pairs strip{&pairs[centre / kStrip * kStrip * depth], depth};
      SMALT_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        *strip.at(block * kColumns + i, static_cast<int>(centre % kStrip)) = source.values[i].bits;
      }
    }
  }
};

// A group takes a tile of kRows rows, and each member follows one of them.
struct HalfOperands {
  static constexpr int kRows = PointLayout::kPoints;
  static constexpr int kCentres = 64;  // That are scored at a time.
  static constexpr int kGroupsPerCore = 4;
  static constexpr i64 kScratchBytes = kRows * kCentres * sizeof(float);

  View<u16> rows;
  View<const kmeans::RowRounding> roundings;
  View<u16> centres;
  int clusters;
  int depth;

  constexpr i64 tiles() const { return roundings.size() / kRows; }

  // Calls visit(first centre, its score and the next kStrip - 1) for this member's row.
  template <class Unit, class Visit>
  SMALT_INLINE void for_runs(Group group, i64 tile, const Visit& visit) const {
    const Strips<float> scores{group.scratch<float>(kRows * kCentres).data(), kRows};
    const Strips<u16> left{&rows[tile * kRows * depth], kRows};
    for (int first = 0; first < clusters; first += kCentres) {
      const int columns = min(round_up(clusters - first, kStrip), kCentres);
      multiply<Unit, Space::global>(group,
                                    {DType::float16, left, {&centres[i64{first} * depth], depth}},
                                    kRows, columns, scores);
      for (int column = 0; column < columns; column += kStrip) {
        visit(first + column, scores.at(group.rank(), column));
      }
      group.barrier();
    }
  }
};

}  // namespace smalt::intel
