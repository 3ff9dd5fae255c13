// The portable Codebook kernels, with several lanes to a distance.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"
#include "kernels/kmeans/codebook/select.hpp"

namespace smalt::cuda {

// A team for rows whose width is a multiple of four. Its distance() loads four columns at a time,
// since gathering the candidates is limited by the L1 cache's requests, and not by their bytes.
// `Stored` is the rows' type if they can be loaded so too, and else void. That changes no bit.
template <int Size, class Stored>
struct QuadLanes : Lanes<Size> {
  using HasOwnDistance = void;

  template <class T>
  static SMALT_INLINE T distance(const kmeans::Data<T>& data, i64 row, View<const T> centre) {
    constexpr int kSteps = kmeans::kSquaresPerBlock / 4;
    const int quads = data.columns() / 4;
    kmeans::Wide<T> total{};
    for (int first = 0; first < quads; first += kSteps * Size) {
      T block = 0;
      // Beyond the end the last quad stands in, so that no load waits for a branch.
      SMALT_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int wanted = first + step * Size + Lanes<Size>::rank();
        const int quad = min(wanted, quads - 1);
        const Quad<T> point = reinterpret_cast<const Quad<T>*>(centre.data())[quad];
        const Quad<T> values = load<T>(data.rows, row, quad);
        T sum = block;
        SMALT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const T difference = fma(point.of[i], -data.scale, values.of[i] * data.scale);
          sum = fma(difference, difference, sum);
        }
        block = wanted < quads ? sum : block;
      }
      total = first == 0 ? kmeans::Wide<T>{block, 0} : total + kmeans::Wide<T>{block, 0};
    }
    const T sum = kmeans::team_sum<Lanes<Size>>(total.high);
    return is_finite(sum) ? sum : infinity<T>();
  }

 private:
  template <class Value>
  struct alignas(sizeof(Value) < 4 ? 4 * sizeof(Value) : 16) Quad {
    Value of[4];
  };

  template <class T>
  static SMALT_INLINE Quad<T> load(const Matrix& rows, i64 row, int quad) {
    Quad<T> widened;
    if constexpr (is_same<Stored, void>) {
      for (int i = 0; i < 4; ++i) widened.of[i] = kmeans::element<T>(rows, row, 4 * quad + i);
    } else {
      const Stored* start = static_cast<const Stored*>(rows.data) + row * rows.row_stride;
      const Quad<Stored> stored = reinterpret_cast<const Quad<Stored>*>(start)[quad];
      for (int i = 0; i < 4; ++i) widened.of[i] = static_cast<T>(stored.of[i]);
    }
    return widened;
  }
};

// Tells the compiler that SelectNearest's lists are in shared memory.
template <class Select>
struct InSharedMemory : Select {
  SMALT_INLINE void operator()(Group& group) const {
    Select known = *this;
    known.memory = {};
    known(group);
  }
};

}  // namespace smalt::cuda
