// The ways in which reductions, scans and scatters combine values.
#pragma once

#include "kernels/tensor/functions.hpp"

namespace smalt::tensor {

enum class Fold : u8 { sum, product, maximum, minimum };

// Calls `body` with the function of two values.
template <class T, class Body>
SMALT_INLINE void with_fold(Fold fold, const Body& body) {
  switch (fold) {
    case Fold::sum: return body([](T a, T b) { return a + b; });
    case Fold::product: return body([](T a, T b) { return a * b; });
    case Fold::maximum: return body([](T a, T b) { return Maximum::at(a, b); });
    case Fold::minimum: return body([](T a, T b) { return Minimum::at(a, b); });
  }
}

template <class T>
SMALT_INLINE T folded(Fold fold, T a, T b) {
  with_fold<T>(fold, [&](auto combine) { a = combine(a, b); });
  return a;
}

template <class T>
SMALT_INLINE T identity(Fold fold) {
  if (fold == Fold::sum || fold == Fold::product) return fold == Fold::product;
  if constexpr (is_real<T>) {
    return fold == Fold::minimum ? infinity<T>() : -infinity<T>();
  } else {
    constexpr i64 kLargest = 0x7fffffffffffffff;
    return fold == Fold::minimum ? kLargest : -kLargest - 1;
  }
}

}  // namespace smalt::tensor
