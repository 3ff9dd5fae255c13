// A round of greedy k-means++ for the small problems of a batch.
#pragma once

#include "backends/cuda/kmeans/batch/arguments.cuh"
#include "backends/cuda/kmeans/warp.cuh"

namespace smalt::cuda {

// Does what kmeans::TrySeeds does. With few columns, that kernel's time goes on passing distances
// through shared memory. Here a thread keeps those of a few rows in registers, and loads `Width` of
// each row's columns at a time, for `Quads` fours of points. A warp takes a span, which is short,
// so that a draw is quick.
template <class T, int Width, int Quads>
struct TryInRegisters {
  static constexpr const char* kVariant = "registers";

  kmeans::RowDistribution<T> distribution;
  kmeans::Points<T> points;
  bool is_first;
  kmeans::Tasks tasks;
  View<T> measured;  // If present, gets every distance, as kmeans::DrawSeeds wants them.

  SMALT_INLINE void operator()(Group& group) const {
    const kmeans::Spans spans = distribution.spans;
    const i64 warps = group.size() / 32;
    for (const i64 span :
         Range(group.index() * warps + group.rank() / 32, spans.count(), group.count() * warps)) {
      for (int first = 0; first < points.count; first += kPointsPerBatch) {
        Quad masses[Quads] = {};
        const i64 end = spans.first(span) + spans.size(span);
        for (i64 row = spans.first(span) + Warp::rank(); row < end; row += kRows * 32)
          add_rows(row, end, first, masses);
        SMALT_UNROLL
        for (int quad = 0; quad < Quads; ++quad) {
          if (first + quad * kQuad >= points.count) break;
          const Quad total = Warp::reduce(masses[quad], sum_of);
          SMALT_UNROLL
          for (int i = 0; i < kQuad; ++i) {
            const int point = first + quad * kQuad + i;
            if (Warp::rank() == 0 && point > 0 && point < points.count)
              distribution.masses[(point - 1) * spans.count() + span] = {total.values[i], 0};
          }
        }
      }
    }
  }

 private:
  static constexpr int kQuad = kmeans::kQuad;
  static constexpr int kPointsPerBatch = Quads * kQuad;
  static constexpr int kRows = kRowsPerSeedingLane * sizeof(float) / sizeof(T);
  using Warp = Lanes<32>;

  struct Quad {
    T values[kQuad];
  };

  static SMALT_INLINE Quad sum_of(Quad a, Quad b) {
    SMALT_UNROLL
    for (int i = 0; i < kQuad; ++i) a.values[i] += b.values[i];
    return a;
  }

  // For up to kRows rows that are a warp apart, and the points from `first` on.
  SMALT_INLINE void add_rows(i64 start, i64 end, int first, Quad (&masses)[Quads]) const {
    const kmeans::Data<T>& data = distribution.data;
    // Beyond the end the last row stands in, without weight.
    const auto row_at = [&](int r) { return min(start + r * 32, end - 1); };
    T closest[kRows];
    T weights[kRows];
    SMALT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const bool is_real = start + r * 32 < end;
      const bool is_known = is_real && !(is_first && first == 0);
      closest[r] = is_known ? distribution.closest[row_at(r)] : infinity<T>();
      weights[r] = is_real ? data.scaled_weight(row_at(r)) : 0;
    }

    Quad squares[kRows][Quads] = {};
#pragma unroll 1
    for (int done = 0; done < points.columns; done += Width) {
      T values[kRows][Width];
      SMALT_UNROLL
      for (int r = 0; r < kRows; ++r) kmeans::load_columns(data.rows, row_at(r), done, values[r]);
      SMALT_UNROLL
      for (int quad = 0; quad < Quads; ++quad) {
        if (first + quad * kQuad >= points.count) break;
        SMALT_UNROLL
        for (int column = 0; column < Width; ++column) {
          if (done + column >= points.columns) break;
          const auto coordinates = points.quad(first + quad * kQuad)[done + column];
          SMALT_UNROLL
          for (int at = 0; at < kRows * kQuad; ++at) {
            // The scale is a power of two, so only the difference is rounded.
            const T difference =
                fma(values[at / kQuad][column], data.scale, -coordinates.values[at % kQuad]);
            T& square = squares[at / kQuad][quad].values[at % kQuad];
            square = fma(difference, difference, square);
          }
        }
      }
    }

    SMALT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (first == 0) {
        closest[r] = ::fmin(closest[r], squares[r][0].values[0]);
        if (start + r * 32 < end) distribution.closest[row_at(r)] = closest[r];
      }
      SMALT_UNROLL
      for (int at = 0; at < kPointsPerBatch; ++at) {
        T& mass = masses[at / kQuad].values[at % kQuad];
        mass = fma(weights[r], ::fmin(closest[r], squares[r][at / kQuad].values[at % kQuad]), mass);
      }
      if (measured.empty() || start + r * 32 >= end) continue;
      T* to = &measured[first * data.rows.rows + row_at(r)];
      SMALT_UNROLL
      for (int at = 0; at < kPointsPerBatch; ++at, to += data.rows.rows) {
        if (first + at < points.count) *to = squares[r][at / kQuad].values[at % kQuad];
      }
    }
  }
};

}  // namespace smalt::cuda
