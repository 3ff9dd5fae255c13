// Scaling a whole matrix of rows to unit length.
#pragma once

#include "kernels/kmeans/cosine/unit_scale.hpp"

namespace smalt::kmeans {

// A row of zeros would be almost equally near every centre, which is the worst case for a search.
// So a stand-in of unit length takes its place. Its signs follow no short pattern, so that no
// structure in the centres makes them tie.
template <class T>
SMALT_INLINE T stand_in(i64 column, i64 columns) {
  constexpr u32 kGoldenRatio = 0x9e3779b9U;
  const T size = 1 / sqrt(static_cast<T>(columns));
  return static_cast<u32>(column) * kGoldenRatio >> 31 == 0 ? size : -size;
}

// Writes every row at unit length, or else its stand-in.
template <class T>
struct ScaleRows {
  static constexpr const char* kHeader = "kernels/kmeans/cosine/scale_rows.hpp";
  static constexpr int kGroupSize = 128;
  static constexpr i64 kScratchBytes = kGroupSize * 3 * sizeof(T);

  Matrix rows;
  View<T> scaled;    // Row-major.
  View<u8> is_zero;  // For each row.

  // How many members share a row where groups have several.
  static constexpr int lanes_for(i64 columns) {
    int lanes = 1;
    while (lanes < kUnitLanes && lanes < columns) lanes *= 2;
    return lanes;
  }

  void operator()(Group& group) const {
    if constexpr (target::Member::kSerial) {
      a_row_each(group);
    } else if (group.size() < kUnitLanes ||
               group.size() > kGroupSize) {  // As the emulator's may be.
      for (const i64 row : group.items(rows.rows)) {
        const auto value = [&](i64 column) { return element<T>(rows, row, column); };
        write(rows, row, UnitScale<T>::of(static_cast<int>(rows.columns), value), 0, 1);
      }
    } else if (is_usual<T>(rows)) {
      a_lane_each(group, as_usual<T>(rows));
    } else {
      a_lane_each(group, rows);
    }
  }

 private:
  // In loops over plain pointers, which a CPU's compiler vectorises.
  SMALT_INLINE void a_row_each(const Group& group) const {
    const i64 columns = rows.columns;
    for (const i64 row : group.items(rows.rows)) {
      T* const to = scaled.slice(row * columns, columns).data();
      const T* const values = row_values(rows, row, 0, columns, to);
      const auto scale =
          UnitScale<T>::of(static_cast<int>(columns), [=](i64 column) { return values[column]; });
      is_zero[row] = scale.is_zero() ? 1 : 0;
      if (scale.is_zero()) {
        for (i64 column = 0; column < columns; ++column) to[column] = stand_in<T>(column, columns);
      } else {
        for (i64 column = 0; column < columns; ++column) to[column] = scale(values[column]);
      }
    }
  }

  SMALT_INLINE void a_lane_each(Group& group, const Matrix& matrix) const {
    const auto columns = static_cast<int>(matrix.columns);
    const int lanes = lanes_for(columns);
    const int lane = group.rank() % lanes;
    const int leader = group.rank() - lane;
    const View<T> largests = group.scratch<T>(group.size());
    const View<Wide<T>> sums = group.scratch<Wide<T>>(group.size());
    const Spans tiles{matrix.rows, group.size() / lanes};
    for (const i64 tile : group.tasks(tiles.count())) {
      const i64 row = tiles.first(tile) + group.rank() / lanes;
      const bool has_row = group.rank() / lanes < tiles.size(tile);
      const int end = has_row ? columns : 0;

      typename Real<T>::Bits bits = 0;
      for_each_value(matrix, row, lane, end, lanes,
                     [&](int /*column*/, T value) { bits = max(bits, magnitude_bits(value)); });
      largests[group.rank()] = bit_cast<T>(bits);
      group.barrier();

      T largest = 0;
      for (int other = 0; has_row && other < lanes; ++other)
        largest = max(largest, T{largests[leader + other]});
      const T prescale = UnitScale<T>::prescale_for(largest);
      Wide<T> sum{};
      for_each_value(matrix, row, lane, end, lanes, [&](int /*column*/, T value) {
        sum += UnitScale<T>::square(value * prescale);
      });
      sums[group.rank()] = sum;
      group.barrier();

      if (!has_row) continue;
      const auto lane_sum = [&](int other) -> Wide<T> { return sums[leader + other]; };
      write(matrix, row, UnitScale<T>::from_lanes(columns, prescale, lane_sum), lane, lanes);
    }
  }

  SMALT_INLINE void write(const Matrix& matrix, i64 row, UnitScale<T> scale, int first,
                          int step) const {
    const View<T> to = scaled.slice(row * matrix.columns, matrix.columns);
    const Range<i64> own(first, matrix.columns, step);
    if (first == 0) is_zero[row] = scale.is_zero() ? 1 : 0;
    if (scale.is_zero()) {
      for (const i64 column : own) to[column] = stand_in<T>(column, matrix.columns);
    } else {
      for_each_value(matrix, row, first, static_cast<int>(matrix.columns), step,
                     [&](int column, T value) { to[column] = scale(value); });
    }
  }

  // Calls visit(column, value) in order. A GPU needs several loads in flight to fill its bandwidth.
  template <class Visit>
  static SMALT_INLINE void for_each_value(const Matrix& matrix, i64 row, int first, int end,
                                          int step, const Visit& visit) {
    constexpr int kInFlight = 8;
    int column = first;
    for (; column + (kInFlight - 1) * step < end; column += kInFlight * step) {
      T values[kInFlight];
      SMALT_UNROLL_ON_GPU
      for (int i = 0; i < kInFlight; ++i) values[i] = element<T>(matrix, row, column + i * step);
      SMALT_UNROLL_ON_GPU
      for (int i = 0; i < kInFlight; ++i) visit(column + i * step, values[i]);
    }
    for (; column < end; column += step) visit(column, element<T>(matrix, row, column));
  }
};

// Gives rows of zeros what their stand-ins cannot: no weight, label 0, and a distance of 1 to every
// centre. Any of the three outputs may be empty.
template <class T>
struct MarkZeroRows {
  static constexpr const char* kHeader = "kernels/kmeans/cosine/scale_rows.hpp";

  View<const u8> is_zero;
  Data<T> data;  // For its weights.
  View<T> weights;
  View<i32> labels;
  Matrix distances;  // Of T.

  void operator()(Group& group) const {
    for (const i64 row : group.items(is_zero.size())) {
      const bool has_direction = is_zero[row] == 0;
      // A product, so that a weight that is not finite is still found out.
      if (!weights.empty()) weights[row] = data.weight(row) * (has_direction ? T{1} : T{0});
      if (has_direction) continue;
      if (!labels.empty()) labels[row] = 0;
      for (i64 centre = 0; centre < distances.columns; ++centre) {
        distances.values<T>()[distances.offset(row, centre)] = 1;
      }
    }
  }
};

}  // namespace smalt::kmeans
