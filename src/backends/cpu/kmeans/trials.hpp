// The CPU's kmeans::MeasureTrials. Vectors run along a row, so rows are read as they lie.
#pragma once

#include <numeric>

#include "backends/cpu/kmeans/along_rows.hpp"
#include "backends/cpu/kmeans/panel.hpp"
#include "kernels/kmeans/seeding/wide.hpp"

namespace smalt::cpu {

constexpr i64 unpacked_size(i64 points, i64 columns) {
  return round_up(points, kmeans::kQuad) * columns;
}

// Writes the points row by row, with their padding, times a factor.
template <class T>
SMALT_OUTLINED void unpack(const kmeans::Points<T>& points, T factor, T* __restrict to) {
  const i64 columns = points.columns;
  for (i64 first = 0; first < points.count; first += kmeans::kQuad, to += kmeans::kQuad * columns) {
    const T* __restrict const from = &points.values[points.offset(first, 0)];
    for (i64 column = 0; column < columns; ++column) {
      SMALT_UNROLL
      for (int i = 0; i < kmeans::kQuad; ++i)
        to[i * columns + column] = from[column * kmeans::kQuad + i] * factor;
    }
  }
}

template <class T>
struct MeasureTrials : kmeans::MeasureTrials<T> {
  using Base = kmeans::MeasureTrials<T>;
  using Base::data, Base::points, Base::squares, Base::tasks;

  static constexpr const char* kVariant = "vector";

  static constexpr i64 scratch_bytes(i64 columns, i64 points) {
    return unpacked_size(points, columns) * i64{sizeof(T)};
  }

  void operator()(Group& group) const {
    T* const unpacked = group.scratch<T>(unpacked_size(points.count, points.columns)).data();
    unpack(points, T{1}, unpacked);
    const i64 share = ceil_div(tasks.end - tasks.first, group.count());
    const i64 first = tasks.first + group.index() * share;
    const i64 end = min(min(first + share, tasks.end) * Base::kRowsPerTask, data.rows.rows);
    // The rows that are due gather in a list, so that every task but the last is whole.
    i32 listed[2 * kTask + kLookAhead];
    int count = 0;
    for (i64 row = first * kTask; row < end; row += kLookAhead) {
      const i64 stop = min(row + kLookAhead, end);
      count += list_due(row, stop, listed + count);
      if (count == 0) continue;
      std::fill_n(listed + count, kTask, listed[count - 1]);
      int done = 0;
      for (; count - done > (stop == end ? 0 : kTask); done += kTask)
        measure_task(listed + done, min(count - done, kTask), unpacked);
      count = max(count - done, 0);
      std::memmove(listed, listed + done, count * sizeof(i32));
    }
  }

 private:
  using Tile = PairTile<T>;
  static constexpr int kRows = Tile::kFour;
  static constexpr int kPoints = Tile::kThree;
  static constexpr i64 kBlock = Tile::kBlock;
  static constexpr int kTask = Base::kRowsPerTask;
  static constexpr int kLookAhead = 512;

  // The others get infinite distances.
  SMALT_INLINE int list_due(i64 first, i64 end, i32* listed) const {
    if (this->marks.empty()) {
      std::iota(listed, listed + (end - first), static_cast<i32>(first));
      return static_cast<int>(end - first);
    }
    for (int point = 0; point < points.count; ++point)
      std::fill_n(&squares[point * data.rows.rows + first], end - first, infinity<T>());
    return list_marked(this->marks, first, end, listed);
  }

  // Each block of the points meets all the task's rows before the next is read. The list goes on
  // for kRows rows beyond the task's last kRows.
  SMALT_OUTLINED void measure_task(const i32* listed, int count, const T* unpacked) const {
    const i64 columns = points.columns;
    T totals[kTask / kRows][round_up(Base::kMostPoints, kPoints)][kRows] = {};
    for (i64 first = 0, width = 0; first < columns; first += width) {
      width = Tile::block_width(first, columns);
      for (int done = 0; done < count; done += kRows) {
        Block next{listed + done + kRows, first};
        if (done + kRows >= count)
          next = first + width < columns ? Block{listed, first + width} : Block{next.rows, 0};
        measure_block({listed + done, first}, width, next, unpacked, totals[done / kRows]);
      }
    }
    for (int point = 0; point < points.count; ++point) {
      SMALT_VECTORISE
      for (int r = 0; r < count; ++r)
        squares[point * data.rows.rows + listed[r]] = totals[r / kRows][point][r % kRows];
    }
  }

  // Of kRows rows, from a column on.
  struct Block {
    const i32* rows;
    i64 column;
  };

  SMALT_INLINE void measure_block(Block own, i64 width, Block next, const T* unpacked,
                                  T (*totals)[kRows]) const {
    const i64 columns = points.columns;
    T buffers[kRows][Tile::kLongestBlock];
    const T* rows[kRows];
    for (int r = 0; r < kRows; ++r)
      rows[r] = kmeans::row_values(data.rows, own.rows[r], own.column, width, buffers[r]);
    const int tiles = ceil_div(points.count, kPoints);
    for (int tile = 0; tile < tiles; ++tile) {
      // Each tile prefetches its share of the next block, so that reading overlaps arithmetic.
      for (int r = tile; r < kRows; r += tiles)
        kmeans::prefetch_values(data.rows, next.rows[r], next.column,
                                min(kBlock, columns - next.column));
      const T* tried[kPoints];
      for (int p = 0; p < kPoints; ++p)
        tried[p] = unpacked + min(tile * kPoints + p, points.count - 1) * columns + own.column;
      Tile::template add<true>(rows, tried, width, data.scale, totals + tile * kPoints);
    }
  }
};

}  // namespace smalt::cpu
