// The CPU's Scan, for rows too few to fill a panel and at least a vector wide. It measures a row
// from several centres at once, with the columns in a vector's lanes.
#pragma once

#include "backends/cpu/kmeans/along_rows.hpp"
#include "kernels/kmeans/codebook/scores.hpp"

namespace smalt::cpu {

template <class T>
struct VectorScan : kmeans::Scan<T> {
  using kmeans::Scan<T>::centres;
  using kmeans::Scan<T>::data;
  using kmeans::Scan<T>::scores;

  static constexpr const char* kVariant = "vector";

  void operator()(Group& group) const {
    const i64 runs = round_up(centres.count, kmeans::Scores::kPadding) / kCentres;
    for (const i64 run : group.items(runs)) {
      for (i64 row = 0; row < data.rows.rows; ++row) measure(row, run * kCentres);
    }
  }

 private:
  static constexpr int kCentres = 8;
  static constexpr int kLineBytes = 64;
  static constexpr i64 kPiece = 1024;  // Columns that are widened together.

  SMALT_OUTLINED void measure(i64 row, i64 first) const {
    const i64 columns = centres.columns;
    const Vector<T> scale = broadcast(data.scale);
    const T* points[kCentres];
    for (int c = 0; c < kCentres; ++c) {
      points[c] = &centres.values[min(first + c, i64{centres.count} - 1) * columns];
    }
    // The hardware's prefetcher does not follow so many short streams.
    const auto* ahead = reinterpret_cast<const u8*>(points[kCentres - 1] + columns);
    Vector<T> sums[kCentres] = {};
    const auto add = [&](const T* values, i64 column, auto keep) __attribute__((always_inline)) {
      SMALT_UNROLL
      for (int line = 0; line < kCentres * kVectorBytes / kLineBytes; ++line, ahead += kLineBytes) {
        __builtin_prefetch(ahead);
      }
      const Vector<T> scaled = load(values) * scale;
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c) {
        const Vector<T> difference = keep(multiply_add(load(points[c] + column), -scale, scaled));
        sums[c] = multiply_add(difference, difference, sums[c]);
      }
    };
    T buffer[kPiece];
    const i64 whole = columns / kLanes<T> * kLanes<T>;
    for (i64 start = 0; start < whole; start += kPiece) {
      const i64 count = min(kPiece, whole - start);
      const T* values = kmeans::row_values(data.rows, row, start, count, buffer);
      for (i64 at = 0; at < count; at += kLanes<T>) {
        add(values + at, start + at, [](Vector<T> all) { return all; });
      }
    }
    // The last vector overlaps the one before it.
    if (const i64 last = columns - kLanes<T>; whole < columns) {
      Vector<T> lane{};
      for (int i = 0; i < kLanes<T>; ++i) lane[i] = static_cast<T>(i);
      const auto is_new = lane >= static_cast<T>(whole - last);
      add(kmeans::row_values(data.rows, row, last, kLanes<T>, buffer), last,
          [&](Vector<T> all) { return is_new ? all : Vector<T>{}; });
    }
    write(row, first, sums);
  }

  SMALT_INLINE void write(i64 row, i64 first, const Vector<T> (&sums)[kCentres]) const {
    float* const to = &scores.values[row * scores.pitch + first];
    SMALT_UNROLL
    for (int c = 0; c < kCentres; ++c) {
      const T square = sum_of_lanes<T>(sums[c]);
      to[c] = first + c < centres.count && is_finite(square) ? static_cast<float>(square)
                                                             : infinity<float>();
    }
  }
};

}  // namespace smalt::cpu
