// Distances from a tile of rows to a dozen points at a time, for seeding and transform.
#pragma once

#include "kernels/kmeans/arithmetic.hpp"

namespace smalt::kmeans {

inline constexpr int kQuad = 4;
inline constexpr int kPointsPerBatch = 3 * kQuad;
// The scratchpad that a tile leaves to its kernel, in up to four arrays.
inline constexpr int kKernelValuesPerRow = 2 * kPointsPerBatch + 2;

// Scaled points, stored as [point / 4][column][point % 4] and padded with zeros.
template <class T>
struct Points {
  struct alignas(kQuad * sizeof(T)) Quad {
    T values[kQuad];
  };

  View<T> values;
  int count;
  int columns;

  constexpr i64 offset(i64 point, i64 column) const {
    return (point / kQuad * columns + column) * kQuad + point % kQuad;
  }
  SMALT_INLINE View<const Quad> quad(int point) const {
    return values.slice(offset(point, 0), i64{columns} * kQuad).template as<const Quad>();
  }
};

// Measures squared distances by direct differences, on rows that it stages in the scratchpad 16
// columns at a time. This is the portable tile; a back end may supply another with the same
// members.
template <class T>
class StagedTile {
  static constexpr i64 kMaxRows = 256;
  static constexpr int kColumnBits = 4;
  static constexpr int kColumns = 1 << kColumnBits;
  static constexpr int kPitch = kColumns + 1;  // Odd, to spread a column over memory banks.
  static constexpr i64 kValuesPerRow = kPitch + kKernelValuesPerRow;
  static constexpr i64 kPadding = 5 * Group::kScratchAlignment;

 public:
  static constexpr const char* kVariant = "portable";

  static constexpr i64 kScratchBytes = kMaxRows * kValuesPerRow * sizeof(T) + kPadding;

  SMALT_INLINE StagedTile(Group& group, const Data<T>& data)
      : group_(group),
        data_(data),
        rows_(static_cast<int>(min(
            kMaxRows, (group.scratch_capacity<u8>() - kPadding) / i64{kValuesPerRow * sizeof(T)}))),
        staged_(group.scratch<T>(rows_ * kPitch)) {
    while (shift_ > 0 && (1 << (shift_ - 1)) >= data.columns()) --shift_;
  }

  SMALT_INLINE int rows() const { return rows_; }

  // Sets out[point * rows() + slot] for a batch of points and the slots of group.each(count).
  SMALT_INLINE void measure(i64 first_row, int count, const Points<T>& points, int first_point,
                            View<T> out) {
    const int batch = min(kPointsPerBatch, points.count - first_point);
    for (int first = 0; first < data_.columns(); first += kColumns) {
      const int width = min(kColumns, data_.columns() - first);
      if (first_row != held_row_ || width != data_.columns()) stage(first_row, count, first, width);
      for (const int slot : group_.each(count)) {
        for (int point = 0; point < batch; point += kQuad) {
          const auto quads = points.quad(first_point + point);
          T sums[kQuad] = {};
          for (int column = 0; column < width; ++column) {
            const T value = staged_[slot * kPitch + column];
            const typename Points<T>::Quad quad = quads[first + column];
            for (int i = 0; i < kQuad; ++i) {
              sums[i] = multiply_add(value - quad.values[i], value - quad.values[i], sums[i]);
            }
          }
          for (int i = 0; i < kQuad; ++i) {
            const int at = (point + i) * rows_ + slot;
            out[at] = first == 0 ? sums[i] : T{out[at]} + sums[i];
          }
        }
      }
    }
  }

 private:
  SMALT_INLINE void stage(i64 first_row, int count, int first, int width) {
    const int items = count << shift_;
    const int mask = (1 << shift_) - 1;
    group_.barrier();
    with_usual_type<T>(data_.rows, [&](const Matrix& matrix) {
      for (const int base : Range(group_.rank(), items, group_.size() << shift_)) {
        T values[kColumns] = {};
        SMALT_UNROLL_ON_GPU
        for (int i = 0; i < kColumns; ++i) {
          if (i > mask) break;
          const int item = min(base + i * group_.size(), items - 1);
          values[i] =
              element<T>(matrix, first_row + (item >> shift_), first + min(item & mask, width - 1));
        }
        SMALT_UNROLL_ON_GPU
        for (int i = 0; i < kColumns; ++i) {
          if (i > mask) break;
          const int item = base + i * group_.size();
          if (item < items)
            staged_[(item >> shift_) * kPitch + (item & mask)] = values[i] * data_.scale;
        }
      }
    });
    group_.barrier();
    held_row_ = first_row;
  }

  const Group& group_;
  const Data<T>& data_;
  int rows_;
  View<T> staged_;
  int shift_ = kColumnBits;
  i64 held_row_ = -1;
};

template <class T, class Tile = StagedTile<T>>
struct Transform {
  static constexpr const char* kHeader = "kernels/kmeans/distances.hpp";
  static constexpr const char* kVariant = Tile::kVariant;

  Data<T> data;
  Points<T> centres;
  Matrix distances;  // Of T.

  void operator()(Group& group) const {
    Tile tile(group, data);
    const View<T> squares = group.scratch<T>(kPointsPerBatch * tile.rows());
    const Spans tiles{data.rows.rows, tile.rows()};
    const T unscale = 1 / data.scale;
    for (const i64 task : group.tasks(tiles.count())) {
      const auto count = static_cast<int>(tiles.size(task));
      for (int first = 0; first < centres.count; first += kPointsPerBatch) {
        tile.measure(tiles.first(task), count, centres, first, squares);
        for (const int slot : group.each(count)) {
          for (int point = 0; point < min(kPointsPerBatch, centres.count - first); ++point) {
            distances.values<T>()[distances.offset(tiles.first(task) + slot, first + point)] =
                sqrt(T{squares[point * tile.rows() + slot]}) * unscale;
          }
        }
      }
    }
  }
};

// Measures again those of Transform's distances whose squares underflowed or overflowed.
template <class T>
struct MendDistances {
  static constexpr const char* kHeader = "kernels/kmeans/distances.hpp";

  Data<T> data;
  Centres<T> centres;
  Matrix distances;

  void operator()(Group& group) const {
    const T least = sqrt(least_reliable_square<T>(data.columns()));
    for (const i64 item : group.items(distances.rows * centres.count)) {
      const i64 row = item / centres.count;
      const auto centre = static_cast<int>(item % centres.count);
      const T found = distances.values<T>()[distances.offset(row, centre)];
      if (found * data.scale > least && is_finite(found)) continue;
      distances.values<T>()[distances.offset(row, centre)] =
          precise_distance<Solo>(data, row, centres[centre]).root();
    }
  }
};

}  // namespace smalt::kmeans
