// Each cluster's weight and weighted coordinate sums, in fixed point. Integer addition is exact, so
// the sums are the same in any order and under any split of the rows, tables of one format merge
// by adding their words, and a row that changes cluster can be taken out again.
#pragma once

#include "kernels/kmeans/data.hpp"

namespace smalt::kmeans {

struct Sums {
  // A row adds less than 2^32 to a word, so 2^31 rows need no carries.
  static constexpr int kWordBits = 32;
  static constexpr u64 kWordMask = 0xffffffffU;

  View<i64> words;          // [cluster][depth][column], where the last column is the weight.
  View<const i32> bottoms;  // For each column, the exponent of the lowest word's unit.
  int depth;

  SMALT_INLINE int weight_column() const { return static_cast<int>(bottoms.size()) - 1; }
  SMALT_INLINE i64 cluster_words() const { return depth * bottoms.size(); }

  // Calls add(offset, amount) for the words of one cluster that a row contributes to.
  template <class Team, class T, class Add>
  SMALT_INLINE void contribution(const Data<T>& data, i64 row, const Add& add) const {
    const Binary weight = data.weighted() ? to_binary(element<T>(data.weights, row, 0)) : Binary{};
    for (const int column : team_columns<Team>(data.columns() + 1)) {
      const Binary value =
          column < data.columns() ? to_binary(element<T>(data.rows, row, column)) : Binary{};
      const int shift = value.exponent + weight.exponent - bottoms[column];
      const auto add_signed = [&](int word, u64 digit) {
        const auto amount = static_cast<i64>(digit);
        add(word * bottoms.size() + column, value.negative == weight.negative ? amount : -amount);
      };
      split(value.digits * weight.digits, shift, add_signed);
      if constexpr (is_same<T, double>) {
        if (data.weighted()) split(high_product(value.digits, weight.digits), shift + 64, add_signed);
      }
    }
  }

  template <class T>
  SMALT_INLINE Scaled<T> total(i64 cluster, int column) const {
    const auto word = [&](int index) -> i64 {
      return index < depth ? i64{words[cluster * cluster_words() + index * bottoms.size() + column]}
                           : 0;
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
  // Cuts digits * 2^shift into words, dropping what lies below the lowest.
  template <class Add>
  static SMALT_INLINE void split(u64 digits, int shift, const Add& add) {
    if (shift < 0) digits = shift > -64 ? digits >> -shift : 0;
    int word = max(shift, 0) / kWordBits;
    const int offset = max(shift, 0) % kWordBits;
    const u64 lowest = (digits << offset) & kWordMask;
    if (lowest != 0) add(word, lowest);
    for (digits >>= kWordBits - offset; digits != 0; digits >>= kWordBits) {
      add(++word, digits & kWordMask);
    }
  }

  // The upper half of the product of two numbers below 2^62.
  static SMALT_INLINE u64 high_product(u64 a, u64 b) {
    const u64 middle = (a >> 32) * (b & kWordMask) + (b >> 32) * (a & kWordMask) +
                       ((a & kWordMask) * (b & kWordMask) >> 32);
    return (a >> 32) * (b >> 32) + (middle >> 32);
  }
};

}  // namespace smalt::kmeans
