// A product of float32 matrices over any strides. Each value is split into two bfloat16s, which
// together have more than float16's precision and all of float32's range.
#pragma once

#include "backends/sycl/linalg/product.hpp"
#include "kernels/linalg/gemm.hpp"

namespace smalt::intel {

// A group takes a square of the result, and each sub-group one tile of it.
struct GemmArguments {
  static constexpr int kSide = 64;
  static constexpr int kDepth = 32;
  static constexpr int kPanel = kSide * kDepth;
  static constexpr int kGroupSize = kSide / kTileRows * kSide;
  static constexpr i64 kScratchBytes = 4 * kPanel * sizeof(u16);

  linalg::Gemm product;

  constexpr i64 down() const { return ceil_div(product.result.rows, kSide); }
  constexpr i64 across() const { return ceil_div(product.result.columns, kSide); }
  constexpr i64 tasks() const { return product.splits * down() * across(); }
};

template <int Lanes, bool Xmx>
struct SplitGemm : GemmArguments, TileKernel<Lanes, Xmx> {
  using Own = Tile<Lanes, Xmx, Space::scratch, Space::scratch>;

  void operator()(Group& group) const {
    // The high and low parts of the left panel, then of the right; and at the end, the sums.
    const View<u16> panels = group.scratch<u16>(4 * kPanel);
    const Strips<u16> left{panels.data(), kSide};
    const Pairs right{panels.data() + 2 * kPanel, kDepth};
    const Strips<float> sums{panels.as<float>().data(), kSide};
    const int row = Own::sub_group() % (kSide / kTileRows) * kTileRows;
    const int column = Own::sub_group() / (kSide / kTileRows) * Lanes;

    for (const i64 task : group.tasks(tasks())) {
      const i64 split = task / across() / down();
      const i64 top = task / across() % down() * kSide;
      const i64 side = task % across() * kSide;
      const i64 end = min((split + 1) * product.split_depth(), product.left.columns);
      Own tile;
      for (i64 first = split * product.split_depth(); first < end; first += kDepth) {
        fill(group, product.left, top, first, end, [&](int i, int k) { return left.at(i, k); });
        fill(group, product.right.transposed(), side, first, end,
             [&](int i, int k) { return right.at(k, i); });
        group.barrier();
        // High x high, low x high and high x low.
        for (int term = 0; term < 3; ++term) {
          for (int step = 0; step < min(end - first, i64{kDepth}); step += kStrip) {
            tile.add(DType::bfloat16, left.at(row, step) + term % 2 * kPanel,
                     right.at(step, column) + term / 2 * kPanel);
          }
        }
        group.barrier();
      }
      tile.store(sums.at(row, column));
      group.barrier();
      deliver(group, sums, product.result_of(split), top, side);
      group.barrier();
    }
  }

 private:
  // Splits kSide rows of `source` from `top`, and kDepth columns from `first`, padded with zeros.
  template <class Place>
  static SMALT_INLINE void fill(const Group& group, const Matrix& source, i64 top, i64 first,
                                i64 end, const Place& place) {
    const View<const float> values = source.values<const float>();
    const bool along_rows = source.column_stride == 1;  // Neighbours read neighbouring values.
    for (const int cell : group.each(kPanel)) {
      const int i = along_rows ? cell / kDepth : cell % kSide;
      const int k = along_rows ? cell % kDepth : cell / kSide;
      const bool inside = top + i < source.rows && first + k < end;
      const float value = inside ? values[source.offset(top + i, first + k)] : 0.F;
      const BFloat16 high(value);
      place(i, k)[0] = high.bits;
      place(i, k)[kPanel] = BFloat16(value - high).bits;
    }
  }

  SMALT_INLINE void deliver(const Group& group, Strips<float> sums, const Matrix& result, i64 top,
                            i64 side) const {
    for (const int cell : group.each(kSide * kSide)) {
      const int row = cell / kSide;
      const int column = cell % kSide;
      if (top + row >= result.rows || side + column >= result.columns) continue;
      float& value = result.values<float>()[result.offset(top + row, side + column)];
      value = product.accumulate ? value + *sums.at(row, column) : *sums.at(row, column);
    }
  }
};

}  // namespace smalt::intel
