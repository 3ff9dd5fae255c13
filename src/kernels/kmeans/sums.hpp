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
    return product_window<T>(value, weight, shift, kWordBits);
  }

  // One column of a cluster's sums, as a floating-point number.
  template <class T>
  SMALT_OUTLINED Scaled<T> total(i64 cluster, int column) const {
    Scaled<T> found;
    totals<T, 1>(cluster, column, 1, [&](int /*lane*/, Scaled<T> value) { found = value; });
    return found;
  }

  // Calls take(lane, total) for up to `Width` columns from `first` on, in loops that vectorise. The
  // carries leave signed digits, of which the highest outweighs all the others, so nothing cancels.
  template <class T, int Width, class Take>
  SMALT_INLINE void totals(i64 cluster, i64 first, int wanted, const Take& take) const {
    const int count = Width == 1 ? 1 : wanted;
    const View<const i32> own_bottoms = bottoms.slice(first, count);
    if constexpr (Width > 1) {
      T exact[2][Width];
      if (exact_totals(cluster, first, count, exact[0], exact[1])) {
        SMALT_VECTORISE
        for (int i = 0; i < count; ++i)
          take(i, Scaled<T>{{exact[0][i], exact[1][i]}, own_bottoms[i]});
        return;
      }
    }
    i64 carries[Width] = {};
    T highs[Width] = {};
    T lows[Width] = {};
    int tops[Width] = {};
    for (int index = 0; index <= depth; ++index) {
      if (index < depth) {
        const View<const i64> line = words.slice(offset(cluster, index) + first, count);
        SMALT_VECTORISE
        for (int i = 0; i < count; ++i) carries[i] += line[i];
      }
      // A zero digit changes nothing, since the value is scaled by one and is normalised already.
      SMALT_VECTORISE
      for (int i = 0; i < count; ++i) {
        const auto digit = static_cast<i32>(carries[i]);
        carries[i] = (carries[i] - digit) >> kWordBits;
        const int shift = digit == 0 ? 0 : tops[i] - index;
        const Wide<T> value =
            plus(digit, Wide<T>{highs[i], lows[i]}.scaled(power_of_two<T>(kWordBits * shift)));
        highs[i] = value.high;
        lows[i] = value.low;
        tops[i] -= shift;
      }
    }
    SMALT_VECTORISE
    for (int i = 0; i < count; ++i)
      take(i, Scaled<T>{{highs[i], lows[i]}, own_bottoms[i] + kWordBits * tops[i]});
  }

 private:
  // A CPU's shortcut, for the sums of a few rows. If a total has some bits fewer than a Wide<T>
  // holds, no step of totals() rounds. Any exact way then gives the same pair, up to a power of
  // two. Returns whether all are so short.
  template <class T>
  SMALT_INLINE bool exact_totals(i64 cluster, i64 first, int count, T* __restrict highs,
                                 T* __restrict lows) const {
    constexpr int kWords = is_same<T, float> ? 2 : 3;
    constexpr double kRounder = 0x1.8p52;  // Its low bits take an integer of magnitude below 2^51.
    constexpr u64 kBeyond45Bits = 0xff;
    if (depth > kWords) return false;
    const i64* lines[kWords];
    double units[kWords];
    SMALT_UNROLL
    for (int word = 0; word < kWords; ++word) {
      lines[word] = words.data() + offset(cluster, min(word, depth - 1)) + first;
      units[word] = word < depth ? power_of_two<double>(word * kWordBits) : 0;
    }
    u64 changed = 0;  // Of kRounder's bits.
    u64 too_long = 0;
    SMALT_VECTORISE
    for (int i = 0; i < count; ++i) {
      const auto term = [&](int word) {
        const u64 bits = bit_cast<u64>(kRounder) + static_cast<u64>(lines[word][i]);
        changed |= bits ^ bit_cast<u64>(kRounder);
        return (bit_cast<double>(bits) - kRounder) * units[word];
      };
      // These sums are exact too, since each first term is a multiple of the second's last bit.
      const Wide<double> upper = Wide<double>::normalised(term(kWords - 1), term(kWords - 2));
      if constexpr (is_same<T, float>) {
        too_long |= magnitude_bits(upper.low) | (bit_cast<u64>(upper.high) & kBeyond45Bits);
        highs[i] = static_cast<T>(upper.high);
        lows[i] = static_cast<T>(upper.high - highs[i]);
      } else {
        const Wide<T> sum = Wide<T>::normalised(upper.high, term(0));
        const Wide<T> total = Wide<T>::normalised(sum.high, sum.low + upper.low);
        too_long |= abs(total.high) < 0x1p102 ? u64{0} : u64{1};
        highs[i] = total.high;
        lows[i] = total.low;
      }
    }
    return too_long == 0 && changed >> Real<double>::kFractionBits == 0;
  }

  // `rest` is below 1, unless the digit is zero.
  template <class T>
  static SMALT_INLINE Wide<T> plus(i32 digit, Wide<T> rest) {
    if constexpr (is_same<T, double>) {
      const Wide<T> sum = Wide<T>::normalised(digit, rest.high);
      return Wide<T>::normalised(sum.high, sum.low + rest.low);
    } else {
      return rest +
             Wide<T>::normalised(static_cast<T>(digit & ~0xff), static_cast<T>(digit & 0xff));
    }
  }
};

}  // namespace smalt::kmeans
