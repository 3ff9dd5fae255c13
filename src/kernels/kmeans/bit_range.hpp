// The bits that a column's values can have, which fix the format of its sums.
#pragma once

#include "kernels/kmeans/sums.hpp"
#include "kernels/kmeans/survey.hpp"

namespace smalt::kmeans {

// The least exponent for which |value| < 2^exponent. The value must be finite and not zero.
template <class T>
SMALT_INLINE int exponent_above(T value) {
  const Binary binary = to_binary(value);
  return binary.exponent + leading_exponent(static_cast<T>(static_cast<i64>(binary.digits))) + 1;
}

// Every value of a column is a multiple of 2^bottom, and of magnitude below 2^top.
struct BitRange {
  int bottom = 0;
  int top = 0;

  template <class T>
  static SMALT_INLINE BitRange of(const ColumnStats<T>& stats) {
    if (stats.largest == 0) return {};
    return {to_binary(bit_cast<T>(0 - stats.smallest_negated)).exponent,
            exponent_above(bit_cast<T>(stats.largest))};
  }

  // Of the products of two columns' values.
  constexpr BitRange operator*(BitRange other) const {
    return {bottom + other.bottom, top + other.top};
  }
  // The Sums::depth that holds these bits exactly.
  constexpr int depth() const { return max(ceil_div(top - bottom, Sums::kWordBits), 1); }
  // The column's entry in Sums::bottoms, at that depth or a greater one.
  constexpr int bottom_at(int words) const { return top - words * Sums::kWordBits; }
};

}  // namespace smalt::kmeans
