// The one definition of a row scaled to unit length, on which the cosine metric works.
//
// Each value is divided by the row's length in twice T's precision, and rounded once. Any finite
// row can be scaled, however large or small. A row whose length is 1 to within rounding stays as it
// is, so scaling twice changes nothing.
#pragma once

#include "kernels/kmeans/data.hpp"

namespace smalt::kmeans {

// Column j is summed in lane j % kUnitLanes, and the lanes in a fixed tree. So the bits are the
// same whether one member takes a whole row or each takes a lane.
inline constexpr int kUnitLanes = 16;

template <class T>
class UnitScale {
 public:
  // For the row whose values are value(column).
  template <class Value>
  SMALT_OUTLINED static UnitScale of(int columns, const Value& value) {
    typename Real<T>::Bits largest = 0;
    for (int column = 0; column < columns; ++column) {
      largest = max(largest, magnitude_bits<T>(value(column)));
    }
    const T prescale = prescale_for(bit_cast<T>(largest));
    T highs[kUnitLanes] = {};
    T lows[kUnitLanes] = {};
    const auto add = [&](i64 first, int lane) {
      const Wide<T> sum = Wide<T>{highs[lane], lows[lane]} + square(value(first + lane) * prescale);
      highs[lane] = sum.high;
      lows[lane] = sum.low;
    };
    int done = 0;
    for (; done + kUnitLanes <= columns; done += kUnitLanes) {
      SMALT_VECTORISE
      for (int lane = 0; lane < kUnitLanes; ++lane) add(done, lane);
    }
    SMALT_UNROLL
    for (int lane = 0; lane < kUnitLanes; ++lane) {
      if (done + lane < columns) add(done, lane);
    }
    return from_lanes(columns, prescale,
                      [&](int lane) { return Wide<T>{highs[lane], lows[lane]}; });
  }

  // The steps of of(), for members that share a row. First a power of two that keeps the squares in
  // range, from the row's largest magnitude.
  static SMALT_INLINE T prescale_for(T largest) {
    return power_of_two<T>(-leading_exponent(largest));
  }
  // Each lane then adds up the squares of its prescaled values, in the order of the columns.
  static SMALT_INLINE Wide<T> square(T value) {
    const T rounded = value * value;
    return {rounded, fma(value, value, -rounded)};
  }
  // lane_sum(lane) is asked only of lanes below `columns`.
  template <class LaneSum>
  static SMALT_INLINE UnitScale from_lanes(int columns, T prescale, const LaneSum& lane_sum) {
    Wide<T> sums[kUnitLanes] = {};
    SMALT_UNROLL
    for (int lane = 0; lane < kUnitLanes; ++lane) {
      if (lane < columns) sums[lane] = lane_sum(lane);
    }
    SMALT_UNROLL
    for (int half = kUnitLanes / 2; half > 0; half /= 2) {
      SMALT_UNROLL
      for (int lane = 0; lane < half; ++lane) {
        if (lane + half < columns) sums[lane] += sums[lane + half];
      }
    }
    if (!is_finite(sums[0].high)) return {1, {1, 0}};
    if (sums[0].high == 0) return {0, {0, 0}};
    return {prescale, inverse_root(sums[0])};
  }

  // Whether the row is all zeros, and so has no direction.
  SMALT_INLINE bool is_zero() const { return prescale_ == 0; }

  // One of the row's values, scaled. Those of a row of zeros, or of a row with a value that is not
  // finite, stay as they are.
  SMALT_INLINE T operator()(T value) const {
    const T prescaled = value * prescale_;
    const T low = inverse_.low == 0 ? 0 : prescaled * inverse_.low;
    return fma(prescaled, inverse_.high, low);
  }

 private:
  SMALT_INLINE UnitScale(T prescale, Wide<T> inverse) : prescale_(prescale), inverse_(inverse) {}

  static SMALT_INLINE Wide<T> inverse_root(Wide<T> sum) {
    const auto shortfall = [&](T root) { return (Wide<T>{1, 0} - sum * square(root)).high; };
    const T estimate = 1 / sqrt(sum.high);
    // Rounding a unit row's values moves its squared length by one epsilon at most.
    const T power = power_of_two<T>(leading_exponent(estimate + estimate / 2));
    if (abs(shortfall(power)) <= 2 * Real<T>::kEpsilon) return {power, 0};
    return {estimate, estimate * shortfall(estimate) / 2};  // A step of Newton's method.
  }

  T prescale_;
  Wide<T> inverse_;
};

}  // namespace smalt::kmeans
