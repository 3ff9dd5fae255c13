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

template <class T>
SMALT_INLINE Vector<T> vector_multiply_add(Vector<T> a, Vector<T> b, Vector<T> c) {
  if constexpr (is_same<T, float>) {
    return multiply_add(a, b, c);
  } else {
#if defined(__AVX512F__)
    return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_pd(a, b, c);
#else
    return a * b + c;
#endif
  }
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

// Sets panel[column * pitch + lane] to (value - origin) * scale for a vector's worth of rows. Lanes
// beyond the matrix repeat its last row. `origin` may be null.
template <class T>
void load_lanes(const Matrix& rows, i64 first_row, const T* origin, T scale, T* panel, i64 pitch) {
  constexpr int kWidth = kLanes<T>;
  const auto put = [&](i64 column, Vector<T> values) {
    store<T>(panel + column * pitch, (origin ? values - origin[column] : values) * scale);
  };
  i64 column = 0;
  if (rows.dtype == dtype_of<T> && first_row + kWidth <= rows.rows) {
    const T* corner = static_cast<const T*>(rows.data) + rows.offset(first_row, 0);
    // A square may read on into the following rows, but not beyond the last.
    const i64 readable = rows.extent() - rows.offset(first_row + kWidth - 1, 0);
    for (; rows.column_stride == 1 && column + kWidth / 4 < rows.columns &&
           column + kWidth <= readable;
         column += kWidth) {
      Vector<T> square[kWidth];
      SMALT_UNROLL
      for (int i = 0; i < kWidth; ++i) square[i] = load(corner + i * rows.row_stride + column);
      transpose<T>(square);
      SMALT_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if (column + i < rows.columns) put(column + i, square[i]);
      }
    }
    for (; column < rows.columns; ++column) {
      Vector<T> values{};
      SMALT_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = corner[rows.offset(i, column)];
      put(column, values);
    }
  }
  for (; column < rows.columns; ++column) {
    T values[kWidth];
    for (int i = 0; i < kWidth; ++i) {
      values[i] = kmeans::element<T>(rows, min(first_row + i, rows.rows - 1), column);
    }
    put(column, load(values));
  }
}

// Stands in for kmeans::StagedTile.
template <class T>
class PanelTile {
 public:
  static constexpr const char* kVariant = "vector";

  static constexpr i64 scratch_bytes(i64 columns) {
    return (columns + 2 * kmeans::kPointsPerBatch) * kRows * i64{sizeof(T)};
  }

  PanelTile(Group& group, const kmeans::Data<T>& data)
      : data_(data), panel_(group.scratch<T>(data.rows.columns * kRows).data()) {}

  static constexpr int rows() { return kRows; }

  void measure(i64 first_row, int /*count*/, const kmeans::Points<T>& points, int first_point,
               View<T> out) {
    for (int lane = 0; lane < kRows && first_row != held_row_; lane += kLanes<T>) {
      load_lanes<T>(data_.rows, first_row + lane, nullptr, data_.scale, panel_ + lane, kRows);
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
            sums[point][v] = vector_multiply_add<T>(difference, difference, sums[point][v]);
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
