// Every row's distance to every centre, by direct differences. A vector's lanes hold different
// centres, which were packed once, so a single row is measured as quickly as its centres are read,
// and a vector of results is a run of the output.
#pragma once

#include <atomic>

#include "backends/cpu/simd/vector.hpp"
#include "kernels/kmeans/codebook/results.hpp"

namespace smalt::cpu {

template <class T>
struct MeasureTable : kmeans::Query<T> {
  using kmeans::Query<T>::centres;
  using kmeans::Query<T>::data;

  static constexpr const char* kVariant = "vector";
  // The register tile, and the rows that share one reading of the centres.
  static constexpr int kVectors = 2;
  static constexpr int kCentres = kVectors * kLanes<T>;
  static constexpr int kRows = 6;
  static constexpr int kStagedRows = 8 * kRows;

  // Scaled, as [centre / kCentres][column][centre % kCentres], and padded with the last centre.
  View<const T> packed;
  i64 splits;  // Of the centres. A task is one of them, for kStagedRows rows.
  Matrix distances;
  View<i32> nonfinite_flag;

  // A multiple of a cache's stride would put a tile's rows in one set.
  static constexpr i64 pitch(i64 columns) { return columns + (columns % 64 == 0 ? 8 : 0); }
  static constexpr i64 scratch_bytes(i64 columns) {
    return kStagedRows * pitch(columns) * i64{sizeof(T)};
  }

  void operator()(Group& group) const {
    const i64 columns = data.columns();
    T* const staged = group.scratch<T>(kStagedRows * pitch(columns)).data();
    const kmeans::Spans blocks{data.rows.rows, kStagedRows};
    const kmeans::Spans ranges{centres.count,
                               round_up(ceil_div(i64{centres.count}, splits), kCentres)};
    for (const i64 task : group.tasks(blocks.count() * ranges.count())) {
      const i64 first = blocks.first(task / ranges.count());
      const i64 count = blocks.size(task / ranges.count());
      const i64 start = ranges.first(task % ranges.count());
      stage(first, count, staged);
      for (const i64 centre :
           Range<i64>(start, start + ranges.size(task % ranges.count()), kCentres)) {
        for (i64 row = 0; row < count; row += kRows) {
          Tile squares;
          measure(staged + row * pitch(columns), &packed[centre * columns], squares);
          for (int i = 0; i < min(count - row, i64{kRows}); ++i) {
            write(first + row + i, static_cast<int>(centre), squares[i]);
          }
        }
      }
    }
  }

 private:
  using Tile = T[kRows][kCentres];

  // Columns in a partial sum. Short ones keep long rows accurate.
  static constexpr i64 kSummed = 32;

  SMALT_INLINE void stage(i64 first, i64 count, T* staged) const {
    const i64 columns = data.columns();
    const T scale = data.scale;
    for (i64 row = 0; row < round_up(count, kRows); ++row, staged += pitch(columns)) {
      const T* values =
          kmeans::row_values(data.rows, first + min(row, count - 1), 0, columns, staged);
      for (i64 column = 0; column < columns; ++column) staged[column] = values[column] * scale;
    }
  }

  // Not inlined, so that the accumulators have the registers to themselves.
  __attribute__((noinline)) void measure(const T* rows, const T* points, Tile& squares) const {
    const i64 columns = data.columns();
    const i64 step = pitch(columns);
    for (i64 first = 0; first < columns; first += kSummed) {
      Vector<T> sums[kRows][kVectors] = {};
      for (i64 column = first; column < min(first + kSummed, columns);
           ++column, points += kCentres) {
        SMALT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Vector<T> value = broadcast(rows[row * step + column]);
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vector<T> difference = value - load(points + v * kLanes<T>);
            sums[row][v] = multiply_add(difference, difference, sums[row][v]);
          }
        }
      }
      SMALT_UNROLL
      for (int row = 0; row < kRows; ++row) {
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          T* const total = squares[row] + v * kLanes<T>;
          store<T>(total, first == 0 ? sums[row][v] : load(total) + sums[row][v]);
        }
      }
    }
  }

  SMALT_INLINE void write(i64 row, int first, const T (&squares)[kCentres]) const {
    const T unscale = 1 / data.scale;
    const T least = kmeans::least_reliable_square<T>(data.columns());
    const int count = min(kCentres, centres.count - first);
    T found[kCentres];
    typename kmeans::Real<T>::Bits unreliable = 0;
    SMALT_VECTORISE
    for (int i = 0; i < kCentres; ++i) {
      found[i] = sqrt(squares[i]) * unscale;
      unreliable |= ((squares[i] > least) & is_finite(squares[i])) ? 0 : 1;
    }
    if (unreliable != 0) mend(row, first, count, squares, found);
    T* const to = &distances.values<T>()[distances.offset(row, first)];
    if (count == kCentres && distances.column_stride == 1) {
      std::memcpy(to, found, sizeof found);
    } else {
      SMALT_VECTORISE
      for (int i = 0; i < kCentres; ++i) {
        if (i == count) break;
        to[i * distances.column_stride] = found[i];
      }
    }
  }

  __attribute__((noinline)) void mend(i64 row, int first, int count, const T* squares,
                                      T* found) const {
    if (!kmeans::are_finite<T>(data.rows, row, {0, data.columns(), 1})) {
      return std::atomic_ref<i32>{nonfinite_flag[0]}.store(1);
    }
    for (int i = 0; i < count; ++i) {
      if (kmeans::is_in_range(squares[i], data.columns())) continue;
      found[i] = kmeans::precise_distance<kmeans::Solo>(data, row, centres[first + i]).root();
    }
  }
};

}  // namespace smalt::cpu
