// The horizontal reduction of a vector.
#pragma once

#include <utility>

#include "backends/cpu/simd/vector.hpp"

namespace smalt::cpu {

// Leaves in each of the first `kept` lanes, a power of two, the fold of every `kept`th from it on.
template <class T, int Half = kLanes<T> / 2, class Combine>
SMALT_INLINE Vector<T> fold_lanes(Vector<T> vector, const Combine& combine, i64 kept = 1) {
  if constexpr (Half > 0) {
    if (Half < kept) return vector;
    const Vector<T> partners =
        [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
          return __builtin_shufflevector(vector, vector, (Lane ^ Half)...);
        }(std::make_integer_sequence<int, kLanes<T>>{});
    return fold_lanes<T, Half / 2>(combine(vector, partners), combine, kept);
  }
  return vector;
}

}  // namespace smalt::cpu
