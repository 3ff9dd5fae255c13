// The matrix product in float64. A task packs a slice of each factor for its block of the result,
// and sums one tile of that at a time in registers.
#pragma once

#include "backends/cpu/simd/vector.hpp"
#include "backends/cpu/tensor/product_operands.hpp"

namespace smalt::cpu {

struct DoubleProduct : ProductOperands<double> {
  static constexpr i64 kTileRows = 6;
  static constexpr i64 kTileColumns = 2 * kLanes<double>;
  static constexpr i64 kSide = 192;   // Of a block,
  static constexpr i64 kDepth = 128;  // whose two slices fit in a core's second cache.
  static constexpr i64 kScratchBytes = 2 * kSide * kDepth * sizeof(double);

  i64 blocks() const { return batch * ceil_div(rows, kSide) * ceil_div(columns, kSide); }

  void operator()(Group& group) const {
    double* const lefts = group.scratch<double>(2 * kSide * kDepth).data();
    double* const rights = lefts + kSide * kDepth;
    const i64 across = ceil_div(columns, kSide);
    const i64 down = ceil_div(rows, kSide);
    for (const i64 block : group.tasks(blocks())) {
      const i64 matrix = block / across / down;
      const i64 row = block / across % down * kSide;
      const i64 column = block % across * kSide;
      const i64 height = min(rows - row, kSide);
      const i64 width = min(columns - column, kSide);
      for (i64 first = 0; first < depth; first += kDepth) {
        const i64 terms = min(depth - first, kDepth);
        pack<kTileRows>(left.from(matrix, first, row), terms, height, lefts);
        pack<kTileColumns>(right.from(matrix, first, column), terms, width, rights);
        for (i64 j = 0; j < width; j += kTileColumns) {
          for (i64 i = 0; i < height; i += kTileRows) {
            alignas(kVectorBytes) double tile[kTileRows][kTileColumns];
            sum_tile(lefts + i * terms, rights + j * terms, terms, tile);
            put_tile(tile, min(height - i, kTileRows), min(width - j, kTileColumns),
                     result.from(matrix, row + i, column + j),
                     (first == 0 ? addend : result).from(matrix, row + i, column + j),
                     first == 0 ? beta : 1);
          }
        }
      }
    }
  }

 private:
  // Into strips of `Width` columns, of which the last is padded with zeros.
  template <i64 Width>
  static void pack(const Factor from, i64 terms, i64 length, double* __restrict to) {
    for (i64 first = 0; first < length; first += Width) {
      const i64 count = min(length - first, Width);
      for (i64 k = 0; k < terms; ++k, to += Width) {
        if (count == Width) {
          SMALT_UNROLL
          for (i64 i = 0; i < Width; ++i) to[i] = from.at(k, first + i);
        } else {
          for (i64 i = 0; i < Width; ++i) to[i] = i < count ? from.at(k, first + i) : 0;
        }
      }
    }
  }

  static SMALT_INLINE void sum_tile(const double* lefts, const double* rights, i64 terms,
                                    double (&tile)[kTileRows][kTileColumns]) {
    Vector<double> sums[kTileRows][2] = {};
    for (i64 k = 0; k < terms; ++k, lefts += kTileRows, rights += kTileColumns) {
      const Vector<double> low = load(rights);
      const Vector<double> high = load(rights + kLanes<double>);
      SMALT_UNROLL
      for (i64 i = 0; i < kTileRows; ++i) {
        sums[i][0] = multiply_add(broadcast(lefts[i]), low, sums[i][0]);
        sums[i][1] = multiply_add(broadcast(lefts[i]), high, sums[i][1]);
      }
    }
    SMALT_UNROLL
    for (i64 i = 0; i < kTileRows; ++i) {
      store<double>(tile[i], sums[i][0]);
      store<double>(tile[i] + kLanes<double>, sums[i][1]);
    }
  }

  void put_tile(const double (&tile)[kTileRows][kTileColumns], i64 height, i64 width,
                const Factor to, const Factor earlier, double share) const {
    for (i64 i = 0; i < height; ++i) {
      for (i64 j = 0; j < width; ++j) put(tile[i][j], to, earlier, share, i, j);
    }
  }
};

inline bool launch_double_product(const Queue& queue, const tensor::Product& product) {
  const tensor::Dims& sizes = product.result.sizes;
  if (sizes[1] < 3 || sizes[2] < 3) return false;  // Most of each tile would be padding.
  const DoubleProduct kernel{ProductOperands<double>(product)};
  LaunchShape shape =
      tensor::shape_for_runs(queue, kernel.blocks(), sizes.product() * ceil_div(kernel.depth, 8));
  shape.scratch_bytes = DoubleProduct::kScratchBytes;
  queue.launch(kernel, shape);
  return true;
}

}  // namespace smalt::cpu
