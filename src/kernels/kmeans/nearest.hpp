// The one definition of a row's nearest centre. Every faster search only shortens the list of
// candidates that comes here.
#pragma once

#include "kernels/kmeans/data.hpp"

namespace smalt::kmeans {

// Bounds the relative error of distance(), however many columns there are. It adds at most 16
// squares in T before it goes on in Wide<T>, so no term meets more than 25 roundings of half an
// epsilon.
template <class T>
inline constexpr T kDistanceError = 16 * Real<T>::kEpsilon;

// The squared distance from a row to the point whose coordinates are point(column), times
// data.scale squared.
template <class Team, class T, class Point>
SMALT_INLINE T distance(const Data<T>& data, i64 row, const Point& point) {
  constexpr int kBlock = 16;
  const auto add_square = [&](T value, i64 column, T sum) {
    const T difference = value * data.scale - point(column) * data.scale;
    return multiply_add(difference, difference, sum);
  };
  const auto add_column = [&](int column, T sum) {
    return add_square(element<T>(data.rows, row, column), column, sum);
  };
  Wide<T> total{};
  int done = 0;
  if constexpr (kVectorWidth > 1) {
    const int whole = data.columns() / kVectorWidth * kVectorWidth;
    for (int first = 0; first < whole; first += kBlock * kVectorWidth) {
      const int count = min(kBlock * kVectorWidth, whole - first);
      T buffer[kBlock * kVectorWidth];
      const T* values = row_values(data.rows, row, first, count, buffer);
      T sums[kVectorWidth] = {};
      for (i64 at = 0; at < count; at += kVectorWidth) {
        SMALT_VECTORISE
        for (int i = 0; i < kVectorWidth; ++i) {
          sums[i] = add_square(values[at + i], first + at + i, sums[i]);
        }
      }
      SMALT_UNROLL
      for (int half = kVectorWidth / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
      }
      total += sums[0];
    }
    done = whole;
  }
  // Every member takes the same whole steps, so that their loads can all be in flight at once.
  for (; done + kBlock * Team::kSize <= data.columns(); done += kBlock * Team::kSize) {
    T block = 0;
    SMALT_UNROLL
    for (int step = 0; step < kBlock; ++step) {
      block = add_column(done + step * Team::kSize + Team::rank(), block);
    }
    total += block;
  }
  T rest = 0;
  for (; done + Team::kSize <= data.columns(); done += Team::kSize) {
    rest = add_column(done + Team::rank(), rest);
  }
  if (done + Team::rank() < data.columns()) rest = add_column(done + Team::rank(), rest);
  const T sum = team_sum<Team>(total.high + rest);
  return is_finite(sum) ? sum : infinity<T>();  // Compensation turns an overflow into NaN.
}

// The unscaled squared distance in twice T's precision. It neither overflows nor underflows.
template <class Team, class T, class Point>
SMALT_INLINE Scaled<T> precise_distance(const Data<T>& data, i64 row, const Point& point) {
  T largest = 0;
  for (const int column : team_columns<Team>(data.columns())) {
    largest = max(largest, abs(element<T>(data.rows, row, column) - point(column)));
  }
  largest = team_max<Team>(largest);
  // Even a finite difference from T's maximum can overflow on the way to its rounding error.
  const int halvings = largest < power_of_two<T>(Real<T>::kBias - 1) ? 0 : 1;
  const int exponent = leading_exponent(largest);
  const T before = power_of_two<T>(-halvings);
  const T after = power_of_two<T>(-exponent);
  Wide<T> total{};
  for (const int column : team_columns<Team>(data.columns())) {
    const Wide<T> difference =
        Wide<T>::sum(element<T>(data.rows, row, column) * before, -point(column) * before)
            .scaled(after);
    total += difference * difference;
  }
  return {team_sum<Team>(total), 2 * (exponent + halvings)};
}

// Whether `a` is below `b` by more than their own rounding, which must not break an exact tie.
template <class T>
SMALT_INLINE bool is_nearer(Scaled<T> a, Scaled<T> b) {
  constexpr int kDecisive = 90;
  constexpr T kTie = 1024 * Real<T>::kEpsilon * Real<T>::kEpsilon;
  const T align = power_of_two<T>(clamp(a.exponent - b.exponent, -kDecisive, kDecisive));
  return (b.value - a.value.scaled(align)).high > kTie * b.value.high;
}

// A row-major table of centres.
template <class T>
struct Centres {
  View<const T> values;
  int count;
  int columns;

  SMALT_INLINE auto operator[](int centre) const {
    return [point = values.slice(i64{centre} * columns, columns)](i64 column) -> T {
      return point[column];
    };
  }
};

// A set of candidates is any type with this for_each. It must visit at least one centre below
// `count`, and may do so in any order and more than once.
struct EveryCentre {
  template <class Visit>
  SMALT_INLINE void for_each(int count, const Visit& visit) const {
    for (int centre = 0; centre < count; ++centre) visit(centre);
  }
};

// The nearest candidate; of equally near ones, the lowest.
template <class Team, class T, class Candidates>
SMALT_INLINE int nearest(const Data<T>& data, i64 row, const Centres<T>& centres,
                         const Candidates& candidates) {
  // Phase 1: measure in T. That decides, unless the two least distances are within their errors.
  int label = -1;
  T best = infinity<T>();
  T second = best;
  candidates.for_each(centres.count, [&](int centre) {
    if (centre == label) return;
    const T found = distance<Team>(data, row, centres[centre]);
    second = min(second, max(best, found));
    if (found < best) label = centre;
    best = min(best, found);
  });
  const T underflow = power_of_two<T>(32 - Real<T>::kBias);
  const T limit = best * (1 + 2 * kDistanceError<T>)+underflow;
  if (second > limit) return label;

  // Phase 2: measure the close candidates again in twice the precision.
  label = -1;
  Scaled<T> least{};
  candidates.for_each(centres.count, [&](int centre) {
    if (distance<Team>(data, row, centres[centre]) > limit) return;
    const Scaled<T> found = precise_distance<Team>(data, row, centres[centre]);
    if (label < 0 || (centre < label ? !is_nearer(least, found) : is_nearer(found, least))) {
      least = found;
      label = centre;
    }
  });
  return label;
}

}  // namespace smalt::kmeans
