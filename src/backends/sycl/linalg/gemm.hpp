// The GEMM of networks and tensors, over any strides and the three narrow floating types.
#pragma once

#include "backends/sycl/linalg/block_product.hpp"
#include "kernels/linalg/matrices.hpp"

namespace smalt::intel {

using linalg::Matrices;  // One for each product of a batch, and for each split of its sum.

// result = alpha * left x right + beta * addend. The summed dimension is cut into `splits` equal
// parts, each with a result of its own. A task is one block of one result.
struct GemmArguments {
  Matrices left;
  Matrices right;
  Matrices result;
  Matrices addend;  // Optional.
  Split split;
  i64 batch = 1;
  i64 splits = 1;
  float alpha = 1;
  float beta = 1;

  constexpr i64 down() const { return ceil_div(result.first.rows, Block::kSide); }
  constexpr i64 across() const { return ceil_div(result.first.columns, Block::kSide); }
  constexpr i64 tasks() const { return batch * splits * down() * across(); }
};

template <class Unit>
struct TileGemm : GemmArguments, TileKernel<Unit> {
  void operator()(Group& group) const {
    const BlockProduct<Unit> block(group, split);
    const i64 depth = left.first.columns;
    const i64 share = ceil_div(depth, splits);
    for (const i64 task : group.tasks(tasks())) {
      const i64 side = task % across() * Block::kSide;
      const i64 top = task / across() % down() * Block::kSide;
      const i64 part = task / across() / down() % splits;
      const i64 product = task / across() / down() / splits;
      const i64 first = min(part * share, depth);
      const i64 count = min(share, depth - first);
      const Panels a{left.of(product, 0).column_range(first, count)};
      const Panels b{right.of(product, 0).transposed().column_range(first, count)};
      const Matrix to = result.of(product, part);
      const Matrix added = addend.of(product, part);
      block.run(a.from(top), b.from(side), [&](int row, int column, float sum) {
        sum *= alpha;
        if (addend.first.data != nullptr) sum += beta * added.load(top + row, side + column);
        to.store(top + row, side + column, sum);
      });
    }
  }
};

}  // namespace smalt::intel
