// Rows turned on their side, so that each lane of a vector works on a row of its own.
#pragma once

#include <utility>

#include "backends/cpu/tuned/vector.hpp"
#include "kernels/kmeans/distances.hpp"

namespace smalt::cpu {

template <class V>
SMALT_INLINE V vector_min(V a, V b) {
  return b < a ? b : a;
}

// Alternates the lanes of a and b, from lane First on.
template <class T, int First, int... Lane>
SMALT_INLINE Vector<T> zip(Vector<T> a, Vector<T> b, std::integer_sequence<int, Lane...> /*all*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes<T>)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(First + Lane / 2 + Lane % 2 * kLanes<T>)...});
#endif
}

template <class T>
SMALT_INLINE void transpose(Vector<T> (&square)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<T>>{};
  SMALT_UNROLL
  for (int round = 1; round < kLanes<T>; round *= 2) {
    Vector<T> zipped[kLanes<T>];
    SMALT_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = zip<T, 0>(square[i], square[i + kHalf], kAll);
      zipped[2 * i + 1] = zip<T, kHalf>(square[i], square[i + kHalf], kAll);
    }
    SMALT_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) square[i] = zipped[i];
  }
}

// Sets panel[column * pitch + lane] to (value - origin) * scale for row_of(lane), which must not
// decrease from lane to lane. `origin` may be null.
template <class T, class RowOf>
void load_lanes(const Matrix& rows, const RowOf& row_of, const T* origin, T scale, T* panel,
                i64 pitch) {
  constexpr int kWidth = kLanes<T>;
  constexpr int kSquaresAhead = 4;
  const i64 columns = rows.columns;
  const auto put = [=](i64 column, Vector<T> values) {
    store<T>(panel + column * pitch, (origin ? values - origin[column] : values) * scale);
  };
  if (rows.dtype != dtype_of<T>) {
    for (i64 column = 0; column < columns; ++column) {
      T values[kWidth];
      for (int i = 0; i < kWidth; ++i) values[i] = kmeans::element<T>(rows, row_of(i), column);
      put(column, load(values));
    }
    return;
  }
  const T* starts[kWidth];
  for (int i = 0; i < kWidth; ++i) {
    starts[i] = static_cast<const T*>(rows.data) + rows.offset(row_of(i), 0);
  }
  // A square may read on into the following rows, but not beyond the last.
  const i64 readable =
      rows.column_stride == 1 ? rows.extent() - rows.offset(row_of(kWidth - 1), 0) : 0;
  i64 column = 0;
  for (; column + kWidth / 4 < columns && column + kWidth <= readable; column += kWidth) {
    Vector<T> square[kWidth];
    SMALT_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      square[i] = load(starts[i] + column);
      __builtin_prefetch(starts[i] + min(column + kSquaresAhead * kWidth, columns - 1));
    }
    transpose<T>(square);
    SMALT_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (column + i < columns) put(column + i, square[i]);
    }
  }
  for (; column < columns; ++column) {
    Vector<T> values{};
    SMALT_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] = starts[i][column * rows.column_stride];
    put(column, values);
  }
}

// Rows are read in bursts, between which the processor's own prefetcher rests.
SMALT_INLINE void prefetch_row(const Matrix& rows, i64 row) {
  __builtin_prefetch(rows.row_range(row, 1).data);
}

// Stands in for kmeans::StagedTile.
template <class T>
class PanelTile {
 public:
  static constexpr const char* kVariant = "vector";

  static constexpr i64 scratch_bytes(i64 columns) {
    return (columns + kmeans::kKernelValuesPerRow) * kRows * i64{sizeof(T)};
  }

  PanelTile(Group& group, const kmeans::Data<T>& data)
      : data_(data), panel_(group.scratch<T>(data.rows.columns * kRows).data()) {}

  static constexpr int rows() { return kRows; }

  void measure(i64 first_row, int /*count*/, const kmeans::Points<T>& points, int first_point,
               View<T> out) {
    const i64 last = data_.rows.rows - 1;
    for (int lane = 0; lane < kRows && first_row != held_row_; lane += kLanes<T>) {
      load_lanes<T>(
          data_.rows, [=](int i) { return min(first_row + lane + i, last); }, nullptr, data_.scale,
          panel_ + lane, kRows);
      for (int i = 0; i < kLanes<T>; ++i)
        prefetch_row(data_.rows, min(first_row + kRows + lane + i, last));
    }
    held_row_ = first_row;
    const int batch = min(kmeans::kPointsPerBatch, points.count - first_point);
    for (int point = 0; point < batch; point += kmeans::kQuad) {
      for (int lane = 0; lane < kRows; lane += kVectors * kLanes<T>) {
        measure_quad(panel_ + lane, points.quad(first_point + point), &out[point * kRows + lane]);
      }
    }
  }

 private:
  static constexpr int kRows = 64;
  static constexpr int kVectors = kVectorRegisters / 8;
  static constexpr int kBlock = 32;  // Columns summed apart, which keeps long sums accurate.

  SMALT_INLINE void measure_quad(const T* panel, View<const typename kmeans::Points<T>::Quad> quads,
                                 T* out) const {
    for (int first = 0; first < data_.columns(); first += kBlock) {
      Vector<T> sums[kmeans::kQuad][kVectors] = {};
      for (i64 column = first; column < min(first + kBlock, data_.columns()); ++column) {
        SMALT_UNROLL
        for (int point = 0; point < kmeans::kQuad; ++point) {
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vector<T> difference =
                load(panel + column * kRows + v * kLanes<T>) - quads[column].values[point];
            sums[point][v] = multiply_add(difference, difference, sums[point][v]);
          }
        }
      }
      SMALT_UNROLL
      for (int point = 0; point < kmeans::kQuad; ++point) {
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          T* total = out + point * kRows + v * kLanes<T>;
          store<T>(total, first == 0 ? sums[point][v] : load(total) + sums[point][v]);
        }
      }
    }
  }

  const kmeans::Data<T>& data_;
  T* panel_;
  i64 held_row_ = -1;
};

}  // namespace smalt::cpu
