// Packing for the CPU's KMeans kernels. A panel is a few rows, transposed, so that each lane of a
// vector works on a row of its own and no horizontal reduction is needed.
#pragma once

#include <algorithm>
#include <utility>

#include "backends/cpu/simd/transpose.hpp"
#include "kernels/kmeans/distances.hpp"

namespace smalt::cpu {

template <class V>
SMALT_INLINE V vector_min(V a, V b) {
  return b < a ? b : a;
}

// Copies `width` columns of `Count` listed rows, whose values have so many bytes, as [column][row].
template <int Bytes, int Count>
SMALT_INLINE void gather_columns(const Matrix& rows, const i32* listed, i64 first, i64 width,
                                 void* to) {
  SMALT_VECTORISE
  for (i64 column = 0; column < width; ++column) {
    SMALT_UNROLL
    for (int i = 0; i < Count; ++i) {
      std::memcpy(
          static_cast<u8*>(to) + (column * Count + i) * Bytes,
          static_cast<const u8*>(rows.data) + rows.offset(listed[i], first + column) * Bytes,
          Bytes);
    }
  }
}

// Sets panel[column * count + lane] to (value - origin) * scale for the `count` rows in `listed`.
// They must fill whole vectors, and their indices must not decrease. `origin` may be null.
template <class T>
SMALT_OUTLINED void load_panel(const Matrix rows, const i32* listed, int count, const T* origin,
                               T scale, T* panel) {
  constexpr int kStep = kStripColumns<T>;
  constexpr i64 kFewestWidened = 16;
  constexpr i64 kMostWidened = 128;
  // A strip may read on into the following rows, but not beyond the last.
  const i64 readable =
      kmeans::is_usual<T>(rows) ? rows.extent() - rows.offset(listed[count - 1], 0) : 0;
  const i64 in_strips = min(rows.columns, readable / kStep * kStep);
  for (int lane = 0; lane < count; lane += kLanes<T>, listed += kLanes<T>, panel += kLanes<T>) {
    const auto put = [=](i64 column, Vector<T> values) {
      store<T>(panel + column * count, (origin ? values - origin[column] : values) * scale);
    };
    for (i64 column = 0; column < in_strips; column += kStep) {
      const T* const first = static_cast<const T*>(rows.data) + column;
      Strip<T> strip;
      load_strip<T>([&](int i) { return first + listed[i] * rows.row_stride; }, strip);
      SMALT_UNROLL
      for (int i = 0; i < kStep; ++i) {
        if (column + i < in_strips) put(column + i, strip[i]);
      }
    }
    // Rows that are stored more narrowly are widened first, a piece at a time.
    i64 done = in_strips;
    while (rows.column_stride == 1 && rows.columns - done >= kFewestWidened) {
      const i64 width = min(kMostWidened, (rows.columns - done) / kStep * kStep);
      T pieces[kLanes<T>][kMostWidened];
      for (int i = 0; i < kLanes<T>; ++i) kmeans::widen(rows, listed[i], done, width, pieces[i]);
      for (i64 column = 0; column < width; column += kStep) {
        Strip<T> strip;
        load_strip<T>([&](int i) { return &pieces[i][column]; }, strip);
        SMALT_UNROLL
        for (int i = 0; i < kStep; ++i) put(done + column + i, strip[i]);
      }
      done += width;
    }
    // What is left, or lies apart, is gathered as it is stored, and then widened in vectors.
    for (; done < rows.columns; done += kFewestWidened) {
      const i64 width = min(kFewestWidened, rows.columns - done);
      T values[kFewestWidened * kLanes<T>];
      const i64 size = width * kLanes<T>;
      T stored[kFewestWidened * kLanes<T>];
      switch (size_of(rows.dtype)) {
        case 1: gather_columns<1, kLanes<T>>(rows, listed, done, width, stored); break;
        case 2: gather_columns<2, kLanes<T>>(rows, listed, done, width, stored); break;
        case 4: gather_columns<4, kLanes<T>>(rows, listed, done, width, stored); break;
        default: gather_columns<sizeof(T), kLanes<T>>(rows, listed, done, width, stored);
      }
      const T* const widened =
          kmeans::row_values(Matrix{stored, 1, size, size, 1, rows.dtype}, 0, 0, size, values);
      for (i64 column = 0; column < width; ++column)
        put(done + column, load(widened + column * kLanes<T>));
    }
  }
}

// Prefetches a row into the L2 cache. Rows are read in bursts, a panel at a time, and the hardware
// prefetcher does not run ahead between bursts.
class RowPrefetcher {
 public:
  explicit RowPrefetcher(const Matrix& rows)
      : start_(static_cast<const u8*>(rows.data)),
        stride_(rows.row_stride * size_of(rows.dtype)),
        bytes_(rows.column_stride == 1 ? min(rows.columns * size_of(rows.dtype), kMostBytes) : 1) {}

  SMALT_INLINE void operator()(i64 row) const {
    constexpr i64 kLineBytes = 64;
    const u8* const first = start_ + row * stride_;
    __builtin_prefetch(first, 0, 2);
    for (i64 at = kLineBytes; at < bytes_; at += kLineBytes) __builtin_prefetch(first + at, 0, 2);
    __builtin_prefetch(first + bytes_ - 1, 0, 2);
  }

 private:
  static constexpr i64 kMostBytes = 8192;  // Of longer rows, a panel would not stay in the cache.

  const u8* start_;
  i64 stride_;
  i64 bytes_;
};

// Lists the marked rows from `first` up to `end`, and returns how many they are. Most are not.
SMALT_INLINE int list_marked(View<const u8> marks, i64 first, i64 end, i32* listed) {
  constexpr i64 kAtOnce = sizeof(u64);
  int count = 0;
  for (; first < end; first += kAtOnce) {
    u64 any = 1;
    if (first + kAtOnce <= end) std::memcpy(&any, &marks[first], sizeof any);
    if (any == 0) continue;
    for (i64 row = first; row < min(first + kAtOnce, end); ++row) {
      listed[count] = static_cast<i32>(row);
      count += marks[row];
    }
  }
  return count;
}

// The CPU's replacement for kmeans::StagedTile, in seeding.
template <class T>
class PanelTile {
 public:
  static constexpr const char* kVariant = "vector";

  static constexpr i64 scratch_bytes(i64 columns) {
    return (columns + kmeans::kKernelValuesPerRow) * kRows * i64{sizeof(T)};
  }

  PanelTile(Group& group, const kmeans::Data<T>& data)
      : data_(data),
        prefetch_(data.rows),
        panel_(group.scratch<T>(data.rows.columns * kRows).data()) {}

  static constexpr int rows() { return kRows; }

  // See TrySeeds::marks.
  void measure_only(View<const u8> marks) { marks_ = marks; }

  void measure(i64 first_row, int count, const kmeans::Points<T>& points, int first_point,
               View<T> out) {
    if (!marks_.empty()) return measure_marked(first_row, count, points, first_point, out.data());
    const i64 last = data_.rows.rows - 1;
    const bool is_new = std::exchange(held_row_, first_row) != first_row;
    if (is_new) {
      i32 listed[kRows];
      for (int lane = 0; lane < kRows; ++lane) listed[lane] = min(lane, count - 1);
      load_panel<T>(data_.rows.row_range(first_row, last + 1 - first_row), listed, kRows, nullptr,
                    data_.scale, panel_);
    }
    const int batch = min(kmeans::kPointsPerBatch, points.count - first_point);
    for (int lane = 0; lane < kRows; lane += kVectors * kLanes<T>) {
      const i64 ahead = first_row + kRows + lane;
      for (i64 row = ahead; is_new && row < min(ahead + kVectors * kLanes<T>, last); ++row) {
        prefetch_(row);
      }
      for (int point = 0; point < batch; point += kmeans::kQuad) {
        measure_quad(panel_ + lane, kRows, points.quad(first_point + point),
                     &out[point * kRows + lane]);
      }
    }
  }

 private:
  static constexpr int kRows = 64;
  static constexpr int kVectors = kVectorRegisters / 8;
  static constexpr int kBlock =
      32;  // Columns in a partial sum. Short ones keep long rows accurate.

  SMALT_OUTLINED void measure_marked(i64 first_row, int count, const kmeans::Points<T>& points,
                                     int first_point, T* out) const {
    constexpr int kAtOnce = kVectors * kLanes<T>;
    const int batch = min(kmeans::kPointsPerBatch, points.count - first_point);
    std::fill_n(out, batch * kRows, infinity<T>());
    i32 listed[kRows + kAtOnce];
    const i64 ahead = min(first_row + kRows, marks_.size());
    const int coming = list_marked(marks_, ahead, min(ahead + kRows, marks_.size()), listed);
    for (int i = 0; i < coming; ++i) prefetch_(listed[i]);
    const int marked = list_marked(marks_, first_row, first_row + count, listed);
    if (marked > 0) std::fill_n(listed + marked, kAtOnce, listed[marked - 1]);
    for (int done = 0; done < marked; done += kAtOnce) {
      load_panel<T>(data_.rows, listed + done, kAtOnce, nullptr, data_.scale, panel_);
      T squares[kmeans::kPointsPerBatch * kRows];
      for (int point = 0; point < batch; point += kmeans::kQuad)
        measure_quad(panel_, kAtOnce, points.quad(first_point + point), squares + point * kRows);
      for (int lane = 0; lane < min(kAtOnce, marked - done); ++lane) {
        for (int at = 0; at < batch * kRows; at += kRows)
          out[at + listed[done + lane] - first_row] = squares[at + lane];
      }
    }
  }

  SMALT_INLINE void measure_quad(const T* panel, int pitch,
                                 View<const typename kmeans::Points<T>::Quad> quads, T* out) const {
    for (int first = 0; first < data_.columns(); first += kBlock) {
      Vector<T> sums[kmeans::kQuad][kVectors] = {};
      for (i64 column = first; column < min(first + kBlock, data_.columns()); ++column) {
        SMALT_UNROLL
        for (int point = 0; point < kmeans::kQuad; ++point) {
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vector<T> difference =
                load(panel + column * pitch + v * kLanes<T>) - quads[column].values[point];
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
  RowPrefetcher prefetch_;
  T* panel_;
  i64 held_row_ = -1;
  View<const u8> marks_;
};

}  // namespace smalt::cpu
