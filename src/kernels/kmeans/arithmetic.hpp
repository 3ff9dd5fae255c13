// Two arithmetics for squared distances, and for masses, which are sums of weighted ones.
//
// No one scale suits both a fill value and the rows around it, or weights of very different sizes.
// So the host tries Bounded, and repeats the work in Unbounded if underflow may have spoilt it.
#pragma once

#include "kernels/kmeans/nearest.hpp"

namespace smalt::kmeans {

// A scaled squared distance above this has lost nothing to underflow.
template <class T>
SMALT_INLINE T least_reliable_square(int columns) {
  return static_cast<T>(columns) * power_of_two<T>(Real<T>::kFractionBits + 4 - Real<T>::kBias);
}

// In T, times the data's scales.
template <class T>
struct Bounded {
  using Square = T;
  using Mass = Wide<T>;

  static SMALT_INLINE Square square_of(T value) { return value; }
  static SMALT_INLINE Mass mass_of(Wide<T> value) { return value; }
  static SMALT_INLINE T leading(Mass mass) { return mass.high; }
  // What the coordinates of Points are multiplied by.
  static SMALT_INLINE T point_scale(const Data<T>& data) { return data.scale; }

  template <class Team, class Point>
  static SMALT_INLINE Square square(const Data<T>& data, i64 row, const Point& point) {
    return distance<Team>(data, row, point);
  }
  static SMALT_INLINE Mass weighted(const Data<T>& data, i64 row, Square square) {
    return {square * data.scaled_weight(row), 0};
  }
};

// In the caller's units, each number with an exponent of its own. It is quickest if data.scale
// suits most rows.
template <class T>
struct Unbounded {
  using Square = Scaled<T>;
  using Mass = Scaled<T>;

  static SMALT_INLINE Square square_of(T value) { return Square::of({value, 0}); }
  static SMALT_INLINE Mass mass_of(Wide<T> value) { return Mass::of(value); }
  static SMALT_INLINE T leading(Mass mass) { return mass.value.high; }
  static SMALT_INLINE T point_scale(const Data<T>& /*data*/) { return 1; }

  template <class Team, class Point>
  static SMALT_INLINE Square square(const Data<T>& data, i64 row, const Point& point) {
    const T scaled = distance<Team>(data, row, point);
    if (scaled > least_reliable_square<T>(data.columns()) && is_finite(scaled)) {
      return Square::of({scaled, 0}, -2 * leading_exponent(data.scale));
    }
    const Scaled<T> precise = precise_distance<Team>(data, row, point);
    return Square::of(precise.value, precise.exponent);
  }
  static SMALT_INLINE Mass weighted(const Data<T>& data, i64 row, Square square) {
    return square * square_of(data.weight(row));
  }
};

}  // namespace smalt::kmeans
