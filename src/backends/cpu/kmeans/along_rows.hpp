// Squared distances by direct differences, with a vector's lanes along the columns. The points are
// read where they lie, so nothing is packed, and the price is a sum of lanes for each pair.
#pragma once

#include "backends/cpu/simd/vector.hpp"
#include "kernels/kmeans/data.hpp"

namespace smalt::cpu {

template <class T, class V>
SMALT_INLINE T sum_of_lanes(V values) {
  if constexpr (sizeof values == 2 * sizeof(T)) {
    return values[0] + values[1];
  } else {
    using Narrower __attribute__((vector_size(sizeof values / 2))) = T;
    Narrower halves[2];
    std::memcpy(halves, &values, sizeof values);
    return sum_of_lanes<T>(halves[0] + halves[1]);
  }
}

// A register tile of the pairs between four points and three others, at least a vector wide.
template <class T>
struct PairTile {
  static constexpr int kFour = 4;
  static constexpr int kThree = 3;
  // Columns in a partial sum. A block of a few points stays in the first cache.
  static constexpr i64 kBlock = 2048 / sizeof(T);
  static constexpr i64 kLongestBlock = kBlock + kLanes<T>;

  // Of the block that starts at `first`. It takes in what would be left if that is under a vector.
  static constexpr i64 block_width(i64 first, i64 columns) {
    return columns - first < kLongestBlock ? columns - first : kBlock;
  }

  // Adds to totals[j][i] the squares of a block of four[i] * scale - three[j].
  template <bool Scaled>
  SMALT_OUTLINED static void add(const T* const* four, const T* const* three, i64 width, T scale,
                                 T (*totals)[kFour]) {
    Vector<T> sums[kThree][kFour] = {};
    const auto add_vector = [&](i64 column, auto keep) __attribute__((always_inline)) {
      SMALT_UNROLL
      for (int i = 0; i < kFour; ++i) {
        const Vector<T> values = Scaled ? load(four[i] + column) * scale : load(four[i] + column);
        SMALT_UNROLL
        for (int j = 0; j < kThree; ++j) {
          const Vector<T> difference = keep(values - load(three[j] + column));
          sums[j][i] = multiply_add(difference, difference, sums[j][i]);
        }
      }
    };
    i64 done = 0;
    for (; done + kLanes<T> <= width; done += kLanes<T>) {
      // The three points' next block. The hardware's prefetcher does not follow so many streams.
      SMALT_UNROLL
      for (int j = 0; j < (Scaled ? 0 : kThree); ++j)
        __builtin_prefetch(three[j] + width + done, 0, 2);
      add_vector(done, [](Vector<T> all) { return all; });
    }
    if (const i64 last = width - kLanes<T>; done < width) {  // It overlaps the vector before it.
      Vector<T> lane{};
      for (int i = 0; i < kLanes<T>; ++i) lane[i] = static_cast<T>(i);
      const auto is_new = lane >= static_cast<T>(done - last);
      add_vector(last, [&](Vector<T> all) { return is_new ? all : Vector<T>{}; });
    }
    SMALT_UNROLL
    for (int j = 0; j < kThree; ++j) {
      SMALT_UNROLL
      for (int i = 0; i < kFour; ++i) totals[j][i] += sum_of_lanes<T>(sums[j][i]);
    }
  }
};

}  // namespace smalt::cpu
