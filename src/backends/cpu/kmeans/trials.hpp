// The CPU's kmeans::MeasureTrials. Vectors run along a row, so rows are read as they lie.
#pragma once

#include "backends/cpu/kmeans/along_rows.hpp"
#include "kernels/kmeans/seeding/wide.hpp"

namespace smalt::cpu {

template <class T>
struct MeasureTrials : kmeans::MeasureTrials<T> {
  using Base = kmeans::MeasureTrials<T>;
  using Base::data, Base::points, Base::squares, Base::tasks;

  static constexpr const char* kVariant = "vector";

  static constexpr i64 scratch_bytes(i64 columns, i64 points) {
    return points * columns * i64{sizeof(T)};
  }

  void operator()(Group& group) const {
    // The points, row by row.
    const i64 columns = points.columns;
    T* const unpacked = group.scratch<T>(points.count * columns).data();
    for (int point = 0; point < points.count; ++point) {
      const T* const from = &points.values[points.offset(point, 0)];
      for (i64 column = 0; column < columns; ++column)
        unpacked[point * columns + column] = from[column * kmeans::kQuad];
    }
    const i64 share = ceil_div(tasks.end - tasks.first, group.count());
    const i64 first = tasks.first + group.index() * share;
    const i64 end = min(min(first + share, tasks.end) * Base::kRowsPerTask, data.rows.rows);
    for (i64 row = first * Base::kRowsPerTask; row < end; row += Base::kRowsPerTask)
      measure_task(row, unpacked);
  }

 private:
  using Tile = PairTile<T>;
  static constexpr int kRows = Tile::kFour;
  static constexpr int kPoints = Tile::kThree;
  static constexpr i64 kBlock = Tile::kBlock;

  // Each block of the points meets all the task's rows before the next is read.
  SMALT_OUTLINED void measure_task(i64 first_row, const T* unpacked) const {
    const i64 columns = points.columns;
    const i64 count = min(i64{Base::kRowsPerTask}, data.rows.rows - first_row);
    T totals[Base::kRowsPerTask / kRows][round_up(Base::kMostPoints, kPoints)][kRows] = {};
    for (i64 first = 0, width = 0; first < columns; first += width) {
      width = Tile::block_width(first, columns);
      for (i64 done = 0; done < count; done += kRows) {
        const bool is_last = done + kRows >= count && first + width < columns;
        const Block next{is_last ? first_row : first_row + done + kRows, is_last ? first + width
                                                                         : done + kRows >= count
                                                                             ? 0
                                                                             : first};
        measure_block({first_row + done, first}, width, next, unpacked, totals[done / kRows]);
      }
    }
    for (int point = 0; point < points.count; ++point) {
      SMALT_VECTORISE
      for (i64 r = 0; r < count; ++r)
        squares[point * data.rows.rows + first_row + r] = totals[r / kRows][point][r % kRows];
    }
  }

  // Where one of kRows rows begins.
  struct Block {
    i64 row;
    i64 column;
  };

  SMALT_INLINE void measure_block(Block own, i64 width, Block next, const T* unpacked,
                                  T (*totals)[kRows]) const {
    const i64 columns = points.columns;
    const i64 last_row = data.rows.rows - 1;
    T buffers[kRows][Tile::kLongestBlock];
    const T* rows[kRows];
    for (int r = 0; r < kRows; ++r)
      rows[r] =
          kmeans::row_values(data.rows, min(own.row + r, last_row), own.column, width, buffers[r]);
    const int tiles = ceil_div(points.count, kPoints);
    for (int tile = 0; tile < tiles; ++tile) {
      // Each tile prefetches its share of the next block, so that reading overlaps arithmetic.
      for (int r = tile; r < kRows; r += tiles)
        kmeans::prefetch_values(data.rows, min(next.row + r, last_row), next.column,
                                min(kBlock, columns - next.column));
      const T* tried[kPoints];
      for (int p = 0; p < kPoints; ++p)
        tried[p] = unpacked + min(tile * kPoints + p, points.count - 1) * columns + own.column;
      Tile::template add<true>(rows, tried, width, data.scale, totals + tile * kPoints);
    }
  }
};

}  // namespace smalt::cpu
