// CUDA's kmeans::MeasureTrials. A warp takes two rows, and its lanes take their columns in turn.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"
#include "kernels/kmeans/seeding/wide.hpp"

namespace smalt::cuda {

template <class T>
struct MeasureTrials : kmeans::MeasureTrials<T> {
  using Base = kmeans::MeasureTrials<T>;
  using Base::data, Base::points, Base::squares, Base::tasks;

  SMALT_INLINE void operator()(Group& group) const {
    for (const i64 task : group.tasks(tasks.end - tasks.first)) {
      const i64 row = (tasks.first + task) * Base::kRowsPerTask + group.rank() / 32 * kRows;
      if (row >= data.rows.rows) continue;
      for (int first = 0; first < points.count; first += kPoints) {
        kmeans::with_usual_type<T>(data.rows, [&](const Matrix& rows) { sweep(rows, row, first); });
      }
    }
  }

 private:
  using Warp = Lanes<32>;
  static constexpr int kRows = Base::kRowsPerTask / kSearchWarps;
  static constexpr int kPoints = kmeans::kPointsPerBatch;  // In each sweep along the rows.
  static constexpr int kInFlight = 4;

  SMALT_INLINE void sweep(const Matrix& rows, i64 first_row, int first_point) const {
    const int columns = points.columns;
    T sums[kRows][kPoints] = {};
#pragma unroll 1
    for (int base = Warp::rank(); base < columns; base += kInFlight * Warp::kSize) {
      T values[kInFlight][kRows];
      SMALT_UNROLL
      for (int i = 0; i < kInFlight * kRows; ++i) {
        values[i / kRows][i % kRows] =
            kmeans::element<T>(rows, min(first_row + i % kRows, rows.rows - 1),
                               min(base + i / kRows * Warp::kSize, columns - 1));
      }
      SMALT_UNROLL
      for (int step = 0; step < kInFlight; ++step) {
        const int column = base + step * Warp::kSize;
        SMALT_UNROLL
        for (int point = 0; point < kPoints; point += kmeans::kQuad) {
          if (column >= columns || first_point + point >= points.count) break;
          const auto quad = points.quad(first_point + point)[column];
          SMALT_UNROLL
          for (int i = 0; i < kRows * kmeans::kQuad; ++i) {
            const int r = i / kmeans::kQuad;
            const T difference = fma(values[step][r], data.scale, -quad.values[i % kmeans::kQuad]);
            T& sum = sums[r][point + i % kmeans::kQuad];
            sum = fma(difference, difference, sum);
          }
        }
      }
    }
    SMALT_UNROLL
    for (int i = 0; i < kRows * kPoints; ++i) {
      const i64 row = first_row + i / kPoints;
      const int point = first_point + i % kPoints;
      if (row >= rows.rows || point >= points.count) continue;
      const T square = kmeans::team_sum<Warp>(sums[i / kPoints][i % kPoints]);
      if (Warp::rank() == 0) squares[point * rows.rows + row] = square;
    }
  }
};

}  // namespace smalt::cuda
