// The CPU's kmeans::MeasureTrials. Vectors run along a row, so rows are read as they lie.
#pragma once

#include "backends/cpu/simd/vector.hpp"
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
    for (i64 row = first * Base::kRowsPerTask; row < end; row += kRows) measure_rows(row, unpacked);
  }

 private:
  // The register tile.
  static constexpr int kRows = 4;
  static constexpr int kPoints = 3;
  // Columns in a partial sum. A block of the rows stays in the first cache for all the points.
  static constexpr i64 kBlock = 2048 / sizeof(T);

  void measure_rows(i64 first_row, const T* unpacked) const {
    const i64 columns = points.columns;
    const i64 last_row = data.rows.rows - 1;
    T totals[round_up(Base::kMostPoints, kPoints)][kRows] = {};
    for (i64 first = 0; first < columns; first += kBlock) {
      const i64 width = min(kBlock, columns - first);
      T buffers[kRows][kBlock];
      const T* rows[kRows];
      for (int r = 0; r < kRows; ++r)
        rows[r] =
            kmeans::row_values(data.rows, min(first_row + r, last_row), first, width, buffers[r]);
      const int tiles = ceil_div(points.count, kPoints);
      for (int tile = 0; tile < tiles; ++tile) {
        // Each tile prefetches its share of the next block, so that reading overlaps arithmetic.
        const bool is_last = first + kBlock >= columns;
        for (int r = tile; r < kRows; r += tiles)
          prefetch_block(min(first_row + r + (is_last ? kRows : 0), last_row),
                         is_last ? 0 : first + kBlock);
        const T* tried[kPoints];
        for (int p = 0; p < kPoints; ++p)
          tried[p] = unpacked + min(tile * kPoints + p, points.count - 1) * columns + first;
        add_tile(rows, tried, width, totals + tile * kPoints);
      }
    }
    for (int point = 0; point < points.count; ++point) {
      for (int r = 0; r < kRows && first_row + r <= last_row; ++r)
        squares[point * data.rows.rows + first_row + r] = totals[point][r];
    }
  }

  SMALT_INLINE void prefetch_block(i64 row, i64 first) const {
    const Matrix& rows = data.rows;
    if (rows.column_stride != 1) return;
    const i64 size = size_of(rows.dtype);
    const u8* const start = static_cast<const u8*>(rows.data) + rows.offset(row, first) * size;
    for (i64 at = 0; at < min(kBlock, rows.columns - first) * size; at += 64)
      __builtin_prefetch(start + at, 0, 2);
  }

  __attribute__((noinline)) void add_tile(const T* const* rows, const T* const* tried, i64 width,
                                          T (*totals)[kRows]) const {
    const T scale = data.scale;
    Vector<T> sums[kPoints][kRows] = {};
    i64 column = 0;
    for (; column + kLanes<T> <= width; column += kLanes<T>) {
      SMALT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vector<T> values = load(rows[r] + column) * scale;
        SMALT_UNROLL
        for (int p = 0; p < kPoints; ++p) {
          const Vector<T> difference = values - load(tried[p] + column);
          sums[p][r] = multiply_add(difference, difference, sums[p][r]);
        }
      }
    }
    SMALT_UNROLL
    for (int p = 0; p < kPoints; ++p) {
      SMALT_UNROLL
      for (int r = 0; r < kRows; ++r) totals[p][r] += sum_of_lanes(sums[p][r]);
    }
    for (; column < width; ++column) {
      for (int p = 0; p < kPoints; ++p) {
        for (int r = 0; r < kRows; ++r) {
          const T difference = rows[r][column] * scale - tried[p][column];
          totals[p][r] += difference * difference;
        }
      }
    }
  }

  template <class Lanes>
  static SMALT_INLINE T sum_of_lanes(Lanes lanes) {
    if constexpr (sizeof lanes == 2 * sizeof(T)) {
      return lanes[0] + lanes[1];
    } else {
      using HalfAsWide __attribute__((vector_size(sizeof lanes / 2))) = T;
      HalfAsWide halves[2];
      std::memcpy(halves, &lanes, sizeof lanes);
      return sum_of_lanes(halves[0] + halves[1]);
    }
  }
};

}  // namespace smalt::cpu
