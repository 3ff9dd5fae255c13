// The cache-blocked GEMM of large strided matrices. A thread takes a tile of the result, and packs
// blocks of the operands into the form that block_gemm() reads.
#pragma once

#include "backends/cpu/linalg/microkernel.hpp"
#include "smalt/buffer.hpp"
#include "smalt/kernel.hpp"

namespace smalt::cpu {

struct Matrices {
  Matrix first;
  i64 stride = 0;

  Matrix part(i64 index, i64 top, i64 rows, i64 left, i64 columns) const {
    Matrix one = first;
    one.data = static_cast<u8*>(first.data) + index * stride * size_of(first.dtype);
    return one.row_range(top, rows).column_range(left, columns);
  }
};

// result = alpha * left * right + beta * addend. No tile's size changes the order of a sum.
struct TiledProduct {
  static constexpr const char* kVariant = "tiled";
  // A panel of the right operand stays in the first cache, and the rest in the second.
  static constexpr i64 kPanel = 64;
  static constexpr i64 kDepth = 128;
  static constexpr i64 kTile = 320;
  static constexpr i64 kPitch = 16;  // Keeps the rows of the left block in different cache sets.
  static constexpr i64 kLeftFloats = (kTile + kPitch) * (kDepth + kPitch);
  static constexpr i64 kScratchBytes = (kTile * kTile + kLeftFloats + kDepth * kPanel) * 4;

  Matrices result;
  Matrices left;
  Matrices right;
  Matrices addend;
  i64 batch = 1;
  float alpha = 1;
  float beta = 1;
  i64 tile_rows = kTile;
  i64 tile_columns = kTile;

  i64 down() const { return ceil_div(result.first.rows, tile_rows); }
  i64 across() const { return ceil_div(result.first.columns, tile_columns); }
  i64 tiles() const { return batch * down() * across(); }

  // Tiles as large and as equal as will keep the threads evenly busy.
  void choose_tiles(i64 threads) {
    const auto divide = [&](i64 rows, i64 columns) {
      tile_rows = round_up(ceil_div(result.first.rows, rows), 8);
      tile_columns = round_up(ceil_div(result.first.columns, columns), kPanel);
    };
    i64 rows = down();
    i64 columns = across();
    divide(rows, columns);
    while (tiles() < 8 * threads && tiles() % threads != 0 &&
           (tile_rows > 32 || tile_columns > kPanel)) {
      ++(tile_columns > max(tile_rows, kPanel) || tile_rows <= 32 ? columns : rows);
      divide(rows, columns);
    }
  }

  void launch(const Queue& queue) {
    constexpr i64 kWorthAThread = 1 << 20;
    const i64 work = batch * result.first.rows * result.first.columns * left.first.columns;
    const i64 threads =
        clamp(work / kWorthAThread, i64{1}, i64{queue.device().info().compute_units});
    choose_tiles(threads);
    queue.launch(*this, {threads == 1 ? 1 : min(tiles(), 64 * threads), 1, kScratchBytes});
  }

  void operator()(Group& group) const {
    float* accumulator = group.scratch<float>(kTile * kTile).data();
    float* block = group.scratch<float>(kLeftFloats).data();
    float* panel = group.scratch<float>(kDepth * kPanel).data();
    for (const i64 tile : group.tasks(tiles())) {
      const i64 index = tile / across() / down();
      const i64 top = tile / across() % down() * tile_rows;
      const i64 edge = tile % across() * tile_columns;
      const i64 rows = min(tile_rows, result.first.rows - top);
      const i64 columns = min(tile_columns, result.first.columns - edge);
      const i64 padded_rows = round_up(rows, 8);
      const auto for_each_panel = [&](const auto& body) {
        for (i64 at = 0; at < columns; at += kPanel) {
          body(at, min(kPanel, columns - at), round_up(min(kPanel, columns - at), 16));
        }
      };
      for (i64 k = 0; k < left.first.columns; k += kDepth) {
        const i64 depth = min(kDepth, left.first.columns - k);
        // block_gemm() takes the left block in either layout, so that is never transposed.
        const Matrix a = left.part(index, top, rows, k, depth);
        const bool by_rows = a.column_stride == 1;
        const int pitch = static_cast<int>((by_rows ? kDepth : kTile) + kPitch);
        by_rows ? pack(block, pitch, a, padded_rows, depth)
                : pack(block, pitch, a.transposed(), depth, padded_rows);
        for_each_panel([&](i64 at, i64 width, i64 padded) {
          pack(panel, padded, right.part(index, k, depth, edge + at, width), depth, padded);
          block_gemm<false>({accumulator + at * padded_rows, block, panel,
                             static_cast<int>(padded_rows), static_cast<int>(padded),
                             static_cast<int>(depth), by_rows ? pitch : 1, by_rows ? 1 : pitch,
                             k > 0});
        });
      }
      for (i64 row = 0; row < rows; ++row) {
        for_each_panel([&](i64 at, i64 width, i64 padded) {
          run_epilogue(accumulator + at * padded_rows + row * padded, index, top + row, edge + at,
                       width);
        });
      }
    }
  }

 private:
  // Copies `from` into rows `pitch` apart, with zeros up to `rows` and `columns`.
  static void pack(float* __restrict to, i64 pitch, const Matrix& from, i64 rows, i64 columns) {
    with_float_type(from.dtype, [&]<class S>(S) {
      const S* __restrict values = static_cast<const S*>(from.data);
      if (from.column_stride == 1) {
        for (i64 row = 0; row < from.rows; ++row) {
          const S* line = values + row * from.row_stride;
          for (i64 i = 0; i < from.columns; ++i) to[row * pitch + i] = line[i];
        }
        return;
      }
      i64 column = 0;
      if constexpr (is_same<S, float>) {
        if (from.row_stride == 1) column = transpose(to, pitch, from);
      }
      for (; column < from.columns; ++column) {
        for (i64 row = 0; row < from.rows; ++row)
          to[row * pitch + column] = values[from.offset(row, column)];
      }
    });
    for (i64 row = columns > from.columns ? 0 : from.rows; row < rows; ++row) {
      for (i64 i = row < from.rows ? from.columns : 0; i < columns; ++i) to[row * pitch + i] = 0;
    }
  }

  // Packs a column-major matrix in blocks of four columns, and returns how many columns it did.
  static i64 transpose(float* to, i64 pitch, const Matrix& from) {
    using Four __attribute__((vector_size(16), aligned(4), may_alias)) = float;
    i64 column = 0;
    for (; column + 4 <= from.columns; column += 4) {
      const float* source = static_cast<const float*>(from.data) + column * from.column_stride;
      i64 row = 0;
      for (; row + 4 <= from.rows; row += 4) {
        const auto in = [&](i64 i) {
          return *reinterpret_cast<const Four*>(source + i * from.column_stride + row);
        };
        const auto out = [&](i64 i, Four value) {
          *reinterpret_cast<Four*>(to + (row + i) * pitch + column) = value;
        };
        const Four a = __builtin_shufflevector(in(0), in(1), 0, 4, 1, 5);
        const Four b = __builtin_shufflevector(in(0), in(1), 2, 6, 3, 7);
        const Four c = __builtin_shufflevector(in(2), in(3), 0, 4, 1, 5);
        const Four d = __builtin_shufflevector(in(2), in(3), 2, 6, 3, 7);
        out(0, __builtin_shufflevector(a, c, 0, 1, 4, 5));
        out(1, __builtin_shufflevector(a, c, 2, 3, 6, 7));
        out(2, __builtin_shufflevector(b, d, 0, 1, 4, 5));
        out(3, __builtin_shufflevector(b, d, 2, 3, 6, 7));
      }
      for (; row < from.rows; ++row) {
        for (i64 i = 0; i < 4; ++i)
          to[row * pitch + column + i] = source[i * from.column_stride + row];
      }
    }
    return column;
  }

  void run_epilogue(float* __restrict accumulator, i64 index, i64 row, i64 column,
                    i64 count) const {
    with_float_type(result.first.dtype, [&]<class S>(S) {
      for (i64 i = 0; i < count; ++i) accumulator[i] *= alpha;
      if (addend.first.data != nullptr) {
        const Matrix from = addend.part(index, row, 1, column, count);
        const S* values = static_cast<const S*>(from.data);
        for (i64 i = 0; i < count; ++i) accumulator[i] += beta * values[i * from.column_stride];
      }
      const Matrix to = result.part(index, row, 1, column, count);
      for (i64 i = 0; i < count; ++i)
        static_cast<S*>(to.data)[i * to.column_stride] = S(accumulator[i]);
    });
  }
};

}  // namespace smalt::cpu
