// Each cluster's weight and weighted coordinate sums, in fixed point. Integer addition is exact, so
// the sums are the same in any order and under any split of the rows, tables of one format merge
// by adding their words, and a row that changes cluster can be taken out again.
#pragma once

#include "kernels/kmeans/data.hpp"

namespace smalt::kmeans {

struct Sums {
  // A row adds less than 2^32 to a word, so 2^31 rows need no carries.
  static constexpr int kWordBits = 32;
  // Deeper sums are for values or weights of widely different sizes. A row touches few of the
  // words.
  static constexpr int kUsualDepth = 8;
  static constexpr u64 kWordMask = 0xffffffffU;

  View<i64> words;          // [cluster][depth][column], where the last column is the weight.
  View<const i32> bottoms;  // For each column, the exponent of the lowest word's unit.
  int depth;

  SMALT_INLINE i64 offset(i64 cluster, int word) const {
    return (cluster * depth + word) * bottoms.size();
  }

  // Holds every product of two values of T.
  template <class T>
  static constexpr int kDeepest =
      ceil_div(2 * (2 * Real<T>::kBias + Real<T>::kFractionBits), kWordBits);

  // The words of a column that value * weight may add to.
  template <class T>
  SMALT_INLINE Range<int> words_of(Binary value, Binary weight, i64 column) const {
    constexpr int kTouched = ceil_div(2 * (Real<T>::kFractionBits + 1), kWordBits) + 1;
    if (depth <= kUsualDepth) return {0, depth, 1};
    const int first = max(value.exponent + weight.exponent - bottoms[column], 0) / kWordBits;
    return {first, min(first + kTouched, depth), 1};
  }

  // What value * weight adds to one word of a column.
  template <class T>
  SMALT_INLINE i64 share(Binary value, Binary weight, i64 column, int word) const {
    const int shift = value.exponent + weight.exponent - bottoms[column] - word * kWordBits;
    u64 bits = shifted(value.digits * weight.digits, shift);
    if constexpr (is_same<T, double>) {
      if (weight.digits != 1)
        bits |= shifted(high_product(value.digits, weight.digits), shift + 64);
    }
    const auto amount = static_cast<i64>(bits & kWordMask);
    return value.negative == weight.negative ? amount : -amount;
  }

  // One column of a cluster's sums, as a floating-point number. A first sweep of the carries finds
  // the sign, and a second the magnitude's digits.
  template <class T>
  SMALT_INLINE Scaled<T> total(i64 cluster, int column) const {
    const auto word = [&](int index) -> i64 {
      return index < depth ? i64{words[offset(cluster, index) + column]} : 0;
    };
    i64 carry = 0;
    for (int index = 0; index < depth; ++index) carry = (carry + word(index)) >> kWordBits;
    const i64 sign = carry < 0 ? -1 : 1;

    Wide<T> value{};
    int top = 0;
    carry = 0;
    for (int index = 0; index <= depth; ++index, carry >>= kWordBits) {
      carry += sign * word(index);
      const auto digit = static_cast<u32>(carry);
      if (digit == 0) continue;
      value = value.scaled(power_of_two<T>(kWordBits * (top - index))) +
              Wide<T>::sum(static_cast<T>(digit & 0xffff0000U), static_cast<T>(digit & 0xffffU));
      top = index;
    }
    return {value.scaled(static_cast<T>(sign)), bottoms[column] + kWordBits * top};
  }

 private:
  static SMALT_INLINE u64 shifted(u64 digits, i64 shift) {
    const u64 moved = digits << (max(shift, i64{0}) & 63) >> (max(-shift, i64{0}) & 63);
    return abs(shift) < 64 ? moved : 0;
  }

  // The upper half of the product of two numbers below 2^62.
  static SMALT_INLINE u64 high_product(u64 a, u64 b) {
    const u64 middle = (a >> 32) * (b & kWordMask) + (b >> 32) * (a & kWordMask) +
                       ((a & kWordMask) * (b & kWordMask) >> 32);
    return (a >> 32) * (b >> 32) + (middle >> 32);
  }
};

}  // namespace smalt::kmeans
