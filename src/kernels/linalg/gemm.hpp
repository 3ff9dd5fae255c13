// A float32 general matrix multiplication (GEMM) over any strides.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::linalg {

// result = left * right, or +=. The summed dimension can be split into equal parts, whose results
// lie `split_stride` values apart.
struct Gemm {
  Matrix left;
  Matrix right;
  Matrix result;
  bool accumulate = false;
  int splits = 1;
  i64 split_stride = 0;
  bool infinities_matter = true;  // If not, a result that is not finite may be any such value.

  constexpr i64 split_depth() const { return ceil_div(left.columns, splits); }
  Matrix result_of(i64 split) const {
    Matrix part = result;
    part.data = static_cast<float*>(result.data) + split * split_stride;
    return part;
  }
};

// A group takes a square tile of the result, and each member a patch of it.
struct PortableGemm {
  static constexpr const char* kHeader = "kernels/linalg/gemm.hpp";
  static constexpr int kPatch = target::Member::kSerial ? 32 : 4;
  static constexpr i64 kScratchBytes = 16 << 10;

  Gemm product;

  void operator()(Group& group) const {
    const i64 room = group.scratch_capacity<Run>();
    int side = 1;
    while ((side + 1) * (side + 1) <= group.size() && 2 * (side + 1) <= room) ++side;
    const Tile tile{side, static_cast<int>(room / (2 * side)), group.scratch<Run>(room)};
    const i64 down = ceil_div(product.result.rows, tile.length());
    const i64 across = ceil_div(product.result.columns, tile.length());
    for (const i64 task : group.tasks(product.splits * down * across)) {
      multiply_tile(group, tile, task / across / down, task / across % down * tile.length(),
                    task % across * tile.length());
    }
  }

 private:
  struct alignas(16) Run {
    float value[kPatch];
  };

  struct Tile {
    int side;   // In patches.
    int depth;  // How many steps of the sum the scratchpad holds.
    View<Run> panels;

    int length() const { return side * kPatch; }
    View<Run> panel(int which) const { return panels.slice(which * side * depth, side * depth); }
  };

  // panel[k][run] = `steps` columns of `source`, from row `first`, with zeros past its end.
  static void fill(const Group& group, const Tile& tile, View<Run> panel, const Matrix& source,
                   i64 first, i64 first_step, int steps) {
    const View<const float> values = source.values<const float>();
    const bool along_rows = source.column_stride == 1;  // Neighbours read neighbouring values.
    for (const int cell : group.each(tile.side * steps)) {
      const int step = along_rows ? cell % steps : cell / tile.side;
      const int run = along_rows ? cell / steps : cell % tile.side;
      Run loaded;
      for (int i = 0; i < kPatch; ++i) {
        const i64 row = first + run * kPatch + i;
        loaded.value[i] = row < source.rows ? values[source.offset(row, first_step + step)] : 0.F;
      }
      panel[step * tile.side + run] = loaded;
    }
  }

  void multiply_tile(const Group& group, const Tile& tile, i64 split, i64 top, i64 left) const {
    const bool has_patch = group.rank() < tile.side * tile.side;
    const int patch_row = group.rank() / tile.side;
    const int patch_column = group.rank() % tile.side;
    const i64 row = top + patch_row * kPatch;
    const i64 column = left + patch_column * kPatch;
    const Matrix result = product.result_of(split);
    const bool has_work = has_patch && row < result.rows && column < result.columns;

    float sums[kPatch][kPatch] = {};
    const i64 end = min((split + 1) * product.split_depth(), product.left.columns);
    for (i64 first = split * product.split_depth(); first < end; first += tile.depth) {
      const int steps = static_cast<int>(min(end - first, i64{tile.depth}));
      fill(group, tile, tile.panel(0), product.left, top, first, steps);
      fill(group, tile, tile.panel(1), product.right.transposed(), left, first, steps);
      group.barrier();
      for (int step = 0; has_work && step < steps; ++step) {
        const Run a = tile.panel(0)[step * tile.side + patch_row];
        const Run b = tile.panel(1)[step * tile.side + patch_column];
        for (int i = 0; i < kPatch; ++i) {
          for (int j = 0; j < kPatch; ++j) {
            sums[i][j] = multiply_add(a.value[i], b.value[j], sums[i][j]);
          }
        }
      }
      group.barrier();
    }

    const View<float> values = result.values<float>();
    for (int i = 0; i < kPatch; ++i) {
      for (int j = 0; j < kPatch; ++j) {
        if (!has_work || row + i >= result.rows || column + j >= result.columns) continue;
        const i64 at = result.offset(row + i, column + j);
        values[at] = product.accumulate ? sums[i][j] + values[at] : sums[i][j];
      }
    }
  }
};

}  // namespace smalt::linalg
