// Comparing two squared distances without any rounding. No tolerance could do that job: being
// within one is not transitive, so a label would depend on which centres a search met, and in what
// order.
#pragma once

#include "kernels/kmeans/data.hpp"

namespace smalt::kmeans {

// A point whose coordinates lie next to each other.
template <class T>
struct PointAt {
  View<const T> coordinates;

  SMALT_INLINE T operator()(i64 column) const { return coordinates[column]; }
};

// Calls body(lane, value, a's, b's, column) for this member's columns in which two points differ.
// A CPU takes kVectorWidth columns together, each in a lane of its own, and gives three zeros for
// those in which the points agree, unless nearly all do.
template <class Team, class T, class Body>
SMALT_INLINE void for_each_difference(const Matrix& rows, i64 row, PointAt<T> a, PointAt<T> b,
                                      const Body& body) {
  const auto columns = static_cast<int>(rows.columns);
  const auto one_column = [&](int column) {
    body(0, element<T>(rows, row, column), a(column), b(column), column);
  };
  int done = 0;
  if constexpr (kVectorWidth > 1) {
    for (; columns - done >= kVectorWidth; done += kVectorWidth) {
      const T* const ours = a.coordinates.data() + done;
      const T* const theirs = b.coordinates.data() + done;
      typename Real<T>::Bits unequal = 0;
      SMALT_VECTORISE
      for (int i = 0; i < kVectorWidth; ++i) unequal |= magnitude_bits(ours[i] - theirs[i]);
      if (unequal == 0) continue;
      int differing = 0;
      SMALT_VECTORISE
      for (int i = 0; i < kVectorWidth; ++i) differing += ours[i] != theirs[i] ? 1 : 0;
      if (differing <= kVectorWidth / 4) {
        SMALT_VECTORISE
        for (int i = 0; i < kVectorWidth; ++i) {
          if (ours[i] != theirs[i]) one_column(done + i);
        }
        continue;
      }
      T buffer[kVectorWidth];
      const T* const values = row_values(rows, row, done, kVectorWidth, buffer);
      T kept[3][kVectorWidth];
      SMALT_VECTORISE
      for (int i = 0; i < kVectorWidth; ++i) {
        const T value = values[i];
        kept[0][i] = ours[i] != theirs[i] ? value : 0;
        kept[1][i] = ours[i] != theirs[i] ? ours[i] : 0;
        kept[2][i] = ours[i] != theirs[i] ? theirs[i] : 0;
      }
      SMALT_VECTORISE
      for (int i = 0; i < kVectorWidth; ++i) body(i, kept[0][i], kept[1][i], kept[2][i], done + i);
    }
  }
  SMALT_ROLLED
  for (const int column : Range(done + Team::rank(), columns, Team::kSize)) {
    if (a(column) != b(column)) one_column(column);
  }
}

// The exponent of the lowest bit that is set. Zero has none, and gives one above any other's.
template <class T>
SMALT_INLINE int lowest_exponent(T value) {
  const Binary binary = to_binary(value);
  const auto digits = static_cast<typename Real<T>::Bits>(binary.digits);
  const T lowest = static_cast<T>(digits & (0 - digits));
  return value == 0 ? Real<T>::kBias + 1 : binary.exponent + leading_exponent(lowest);
}

// The sign of |x - a|^2 - |x - b|^2 for a row x. That is a sum of the products aa - bb - 2xa + 2xb,
// and each pass adds up a window of their bits as integers. The passes go from the highest window
// down, until the bits below cannot change the sign. So they need no memory, whatever the range.
template <class Team, class T>
SMALT_OUTLINED int compare_exactly(const Matrix& rows, i64 row, PointAt<T> a, PointAt<T> b) {
  constexpr int kWindowBits = 30;     // Leaves room in 64 bits for the sum over 2^30 columns.
  int heights[2][kVectorWidth] = {};  // Biased exponents: of the two points' values, and of all.
  int depths[kVectorWidth] = {};      // Of the lowest bits, below kBeyond.
  constexpr int kBeyond =
      Real<T>::kBias + Real<T>::kFractionBits;  // No bit's exponent is so far out.
  for_each_difference<Team>(rows, row, a, b, [&](int lane, T x, T ours, T theirs, int /*column*/) {
    const int height = to_binary(max(abs(ours), abs(theirs))).exponent + kBeyond;
    heights[0][lane] = max(heights[0][lane], height);
    heights[1][lane] = max(heights[1][lane], max(height, to_binary(x).exponent + kBeyond));
    const int lowest = min(lowest_exponent(x), min(lowest_exponent(ours), lowest_exponent(theirs)));
    depths[lane] = max(depths[lane], kBeyond - lowest);
  });
  const auto greatest = [](const int (&lanes)[kVectorWidth]) {
    int most = 0;
    for (const int value : lanes) most = max(most, value);
    return team_max<Team>(most);
  };
  // Every product is a multiple of 2^bottom, and of magnitude below 2^top.
  const int bottom = 2 * (kBeyond - greatest(depths));
  int top = greatest(heights[0]) + greatest(heights[1]) + 3 - 2 * Real<T>::kBias;

  i64 total = 0;  // In units of 2^top. What lies below is less than one for each product.
  for (; top > bottom && abs(total) < 4 * rows.columns; top -= kWindowBits) {
    i64 sums[kVectorWidth] = {};
    for_each_difference<Team>(
        rows, row, a, b, [&](int lane, T x, T ours, T theirs, int /*column*/) {
          const Binary value = to_binary(x);
          const auto score = [&](Binary coordinate) {
            const int shift = coordinate.exponent - top + kWindowBits;
            return product_window<T>(coordinate, coordinate, shift + coordinate.exponent,
                                     kWindowBits) -
                   product_window<T>(value, coordinate, shift + value.exponent + 1, kWindowBits);
          };
          sums[lane] += score(to_binary(ours)) - score(to_binary(theirs));
        });
    i64 window = 0;
    for (const i64 sum : sums) window += sum;
    total = total * (i64{1} << kWindowBits) + team_sum<Team>(window);
  }
  return int{total > 0} - int{total < 0};
}

// The lowest 64 bits of a number that is a multiple of 2^exponent. Sums and products of these are
// exact, and a number that is known to be small follows from its residue alone.
struct Residue {
  static constexpr int kExponentOfZero = 1 << 20;

  u64 bits = 0;
  i64 exponent = kExponentOfZero;

  template <class T>
  static SMALT_INLINE Residue of(T value) {
    const Binary binary = to_binary(value);
    return {binary.negative != 0 ? 0 - binary.digits : binary.digits,
            value == 0 ? kExponentOfZero : binary.exponent};
  }

  SMALT_INLINE Residue operator+(Residue other) const {
    const i64 lowest = min(exponent, other.exponent);
    return {shifted(bits, exponent - lowest) + shifted(other.bits, other.exponent - lowest),
            lowest};
  }
  SMALT_INLINE Residue operator-(Residue other) const {
    return *this + Residue{0 - other.bits, other.exponent};
  }
  SMALT_INLINE Residue operator*(Residue other) const {
    return {bits * other.bits, exponent + other.exponent};
  }

  // Whether sign() holds for a number of magnitude below 2^top.
  SMALT_INLINE bool determines(int top) const { return top < exponent + 64; }
  SMALT_INLINE int sign() const { return bits == 0 ? 0 : bits >> 63 != 0 ? -1 : 1; }
};

}  // namespace smalt::kmeans
