// The one definition of a row's nearest centre. Every faster search only shortens the list of
// candidates that comes here.
#pragma once

#include "kernels/kmeans/exact.hpp"

namespace smalt::kmeans {

// Bounds the relative error of distance(), however many columns there are. It adds at most 16
// squares in T before it goes on in Wide<T>, so no term meets more than 25 roundings of half an
// epsilon.
template <class T>
inline constexpr T kDistanceError = 16 * Real<T>::kEpsilon;

// The squares that distance() adds in T before it goes on in Wide<T>.
inline constexpr int kSquaresPerBlock = 16;

// Adds the upper half of 2 * Half values to the lower, and so on until one is left.
template <int Half, class T>
SMALT_INLINE T fold(const T* values) {
  T sums[Half];
  SMALT_VECTORISE
  for (int i = 0; i < Half; ++i) sums[i] = values[i] + values[i + Half];
  if constexpr (Half == 1) {
    return sums[0];
  } else {
    return fold<Half / 2>(sums);
  }
}

// Calls body(lane) in loops of one vector each. GCC would keep a longer loop's totals in memory.
template <class T, int Width, class Body>
SMALT_INLINE void in_registers(const Body& body) {
#ifdef __AVX512F__
  constexpr int kLanes = 64 / sizeof(T);
#else
  constexpr int kLanes = 32 / sizeof(T);
#endif
  SMALT_UNROLL
  for (int first = 0; first < Width; first += kLanes) {
    SMALT_VECTORISE
    for (int i = 0; i < kLanes; ++i) body(first + i);
  }
}

// distance() for a CPU, over the first `whole` columns, which fill whole vectors.
template <int Width, class T, class Point>
SMALT_OUTLINED T distance_in_vectors(const Data<T>& data, i64 row, const Point& point, i64 whole) {
  constexpr i64 kPiece = kSquaresPerBlock * Width;
  const T scale = data.scale;
  T buffer[kPiece];
  Wide<T> total{};
  for (i64 first = 0; first < whole; first += kPiece) {
    const i64 count = min(kPiece, whole - first);
    const T* values = row_values(data.rows, row, first, count, buffer);
    T sums[Width];
    in_registers<T, Width>([&](int i) { sums[i] = 0; });
    for (i64 at = 0; at < count; at += Width) {
      in_registers<T, Width>([&](int i) {
        const T difference = values[at + i] * scale - point(first + at + i) * scale;
        sums[i] = multiply_add(difference, difference, sums[i]);
      });
    }
    const T sum = fold<Width / 2>(sums);
    total = first == 0 ? Wide<T>{sum, 0} : total + Wide<T>{sum, 0};
  }
  return total.high;
}

template <int Width, class T, class Point>
SMALT_INLINE T distance_in_series(const Data<T>& data, i64 row, const Point& point) {
  const i64 whole = data.rows.columns & -Width;
  const i64 left = data.rows.columns - whole;
  const T most = whole == 0 ? 0 : distance_in_vectors<Width>(data, row, point, whole);
  if (left == 0) return most;
  T buffer[Width];
  const T* values = row_values(data.rows, row, whole, left, buffer);
  T rest = 0;
  SMALT_VECTORISE
  for (i64 i = 0; i < left; ++i) {
    const T difference = values[i] * data.scale - point(whole + i) * data.scale;
    rest = multiply_add(difference, difference, rest);
  }
  return most + rest;
}

template <class Team, class T, class Point>
SMALT_OUTLINED T distance_in_team(const Data<T>& data, i64 row, const Point& point) {
  constexpr int kBlock = kSquaresPerBlock;
  const auto add_column = [&](int column, T sum) {
    const T difference =
        element<T>(data.rows, row, column) * data.scale - point(column) * data.scale;
    return multiply_add(difference, difference, sum);
  };
  Wide<T> total{};
  int done = 0;
  // Every member takes the same whole steps, so that their loads can all be in flight at once.
  for (; done + kBlock * Team::kSize <= data.columns(); done += kBlock * Team::kSize) {
    T block = 0;
    SMALT_UNROLL_ON_GPU
    for (int step = 0; step < kBlock; ++step) {
      block = add_column(done + step * Team::kSize + Team::rank(), block);
    }
    total += block;
  }
  T rest = 0;
  // Beyond the end the last column stands in, so that no load waits for a branch.
  constexpr int kBatch = target::Member::kSerial ? 1 : 4;
  for (; done < data.columns(); done += kBatch * Team::kSize) {
    SMALT_UNROLL_ON_GPU
    for (int step = 0; step < kBatch; ++step) {
      const int column = done + step * Team::kSize + Team::rank();
      const T more = add_column(min(column, data.columns() - 1), rest);
      rest = column < data.columns() ? more : rest;
    }
  }
  return team_sum<Team>(total.high + rest);
}

// The squared distance from a row to the point whose coordinates are point(column), times
// data.scale squared.
template <class Team, class T, class Point>
SMALT_INLINE T distance(const Data<T>& data, i64 row, const Point& point) {
  T sum = 0;
  if constexpr (kVectorWidth > 1) {
    sum = distance_in_series<kVectorWidth>(data, row, point);
  } else {
    sum = distance_in_team<Team>(data, row, point);
  }
  return is_finite(sum) ? sum : infinity<T>();  // Compensation turns an overflow into NaN.
}

// A centre whose distance() is above this is truly farther than one whose distance() is `square`.
template <class T>
SMALT_INLINE T close_limit(T square) {
  const T underflow = power_of_two<T>(32 - Real<T>::kBias);
  return square * (1 + 2 * kDistanceError<T>)+underflow;
}

// Calls body(lane, value, column) for this member's columns of a row. On a CPU, neighbouring calls
// have different lanes below kVectorWidth, so that a total for each lane lets them vectorise.
template <class Team, class T, class Body>
SMALT_INLINE void for_each_column(const Matrix& rows, i64 row, const Body& body) {
  const auto columns = static_cast<int>(rows.columns);
  int done = 0;
  if constexpr (kVectorWidth > 1) {
    constexpr int kPiece = 256;
    while (columns - done >= kVectorWidth) {
      const int count = min(kPiece, (columns - done) / kVectorWidth * kVectorWidth);
      T buffer[kPiece];
      const T* values = row_values(rows, row, done, count, buffer);
      for (i64 at = 0; at < count; at += kVectorWidth) {
        SMALT_VECTORISE
        for (int i = 0; i < kVectorWidth; ++i) body(i, values[at + i], done + at + i);
      }
      done += count;
    }
  }
  for (const int column : Range(done + Team::rank(), columns, Team::kSize)) {
    body(0, element<T>(rows, row, column), column);
  }
}

// Adds up the double-word totals that such a loop has kept for each lane.
template <class T>
SMALT_OUTLINED Wide<T> sum_of_lanes(T (&highs)[kVectorWidth], T (&lows)[kVectorWidth],
                                    i64 columns) {
  SMALT_UNROLL
  for (int half = kVectorWidth / 2; half > 0; half /= 2) {
    if (columns < kVectorWidth) break;  // Only the first lane was used.
    for (int i = 0; i < half; ++i) {
      const Wide<T> sum = Wide<T>{highs[i], lows[i]} + Wide<T>{highs[i + half], lows[i + half]};
      highs[i] = sum.high;
      lows[i] = sum.low;
    }
  }
  return {highs[0], lows[0]};
}

// On a CPU a double is quicker than a pair of floats, has more bits, and has range enough.
template <class Point>
SMALT_INLINE Scaled<float> distance_in_doubles(const Matrix& rows, i64 row, const Point& point) {
  double sums[kVectorWidth] = {};
  for_each_column<Solo, float>(rows, row, [&](int lane, float value, i64 column) {
    const double difference = double{value} - point(column);
    sums[lane] += difference * difference;
  });
  const double sum = rows.columns < kVectorWidth ? sums[0] : fold<(kVectorWidth + 1) / 2>(sums);
  const int exponent = sum == 0 ? 2 * (1 - Real<float>::kBias) : leading_exponent(sum) & -2;
  const double scaled = sum * power_of_two<double>(-exponent);
  const auto high = static_cast<float>(scaled);
  return {{high, static_cast<float>(scaled - high)}, exponent};
}

// The unscaled squared distance in twice T's precision. It neither overflows nor underflows.
template <class Team, class T, class Point>
SMALT_OUTLINED Scaled<T> precise_distance(const Data<T>& data, i64 row, const Point& point) {
  if constexpr (kVectorWidth > 1 && is_same<T, float>)
    return distance_in_doubles(data.rows, row, point);
  T most[kVectorWidth] = {};
  for_each_column<Team, T>(data.rows, row, [&](int lane, T value, i64 column) {
    most[lane] = max(most[lane], abs(value - point(column)));
  });
  T largest = 0;
  for (const T value : most) largest = max(largest, value);
  largest = team_max<Team>(largest);
  // Even a finite difference from T's maximum can overflow on the way to its rounding error.
  const int halvings = largest < power_of_two<T>(Real<T>::kBias - 1) ? 0 : 1;
  const int exponent = leading_exponent(largest);
  if (kVectorWidth > 1 && largest == 0) return {{}, 2 * exponent};  // A row that is the point.
  const T before = power_of_two<T>(-halvings);
  const T after = power_of_two<T>(-exponent);
  T highs[kVectorWidth] = {};
  T lows[kVectorWidth] = {};
  for_each_column<Team, T>(data.rows, row, [&](int lane, T value, i64 column) {
    const Wide<T> difference = Wide<T>::sum(value * before, -point(column) * before).scaled(after);
    const Wide<T> sum = Wide<T>{highs[lane], lows[lane]} + difference * difference;
    highs[lane] = sum.high;
    lows[lane] = sum.low;
  });
  return {team_sum<Team>(sum_of_lanes(highs, lows, data.rows.columns)), 2 * (exponent + halvings)};
}

// Double-word squared distances that differ by more than this fraction are truly in that order.
// Each column adds less than epsilon squared to their errors, which a SparseRow magnifies up to 25
// times.
template <class T>
SMALT_INLINE T precise_margin(int columns) {
  return 64 * Real<T>::kEpsilon * Real<T>::kEpsilon * static_cast<T>(columns + 16);
}

// The sign of the difference between two such distances, or zero if rounding may have decided it.
template <class T>
SMALT_INLINE int compare_precisely(Scaled<T> a, Scaled<T> b, int columns) {
  constexpr int kDecisive = 90;
  const T align = power_of_two<T>(clamp(a.exponent - b.exponent, -kDecisive, kDecisive));
  const T difference = (a.value.scaled(align) - b.value).high;
  if (abs(difference) <= precise_margin<T>(columns) * b.value.high) return 0;
  return difference < 0 ? -1 : 1;
}

// A point that is a row of any matrix.
template <class T>
struct RowAt {
  const Matrix& rows;
  i64 row;

  SMALT_INLINE T operator()(i64 column) const { return element<T>(rows, row, column); }
};

// A row-major table of centres.
template <class T>
struct Centres {
  View<const T> values;
  int count;
  int columns;

  SMALT_INLINE PointAt<T> operator[](int centre) const {
    return {values.slice(i64{centre} * columns, columns)};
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

// The two least of some distance()s, and a centre that has the first.
template <class T>
struct TwoNearest {
  int label = -1;
  T best = infinity<T>();
  T second = infinity<T>();

  // Whether they differ by more than their errors.
  SMALT_INLINE bool is_decisive() const { return second > close_limit(best); }
};

template <class Team, class T, class Candidates>
SMALT_INLINE TwoNearest<T> two_nearest(const Data<T>& data, i64 row, const Centres<T>& centres,
                                       const Candidates& candidates) {
  TwoNearest<T> two;
  candidates.for_each(centres.count, [&](int centre) {
    if (centre == two.label) return;
    const T found = distance<Team>(data, row, centres[centre]);
    two.second = min(two.second, max(two.best, found));
    if (found < two.best) two.label = centre;
    two.best = min(two.best, found);
  });
  return two;
}

// Measures again, in twice the precision, the candidates whose distance() is close to `best`, and
// compares exactly those that are still too close to tell apart.
template <class Team, class T, class Candidates>
SMALT_INLINE int nearest_of_close(const Data<T>& data, i64 row, const Centres<T>& centres,
                                  const Candidates& candidates, T best) {
  const T limit = close_limit(best);
  int label = -1;
  Scaled<T> least{};
  candidates.for_each(centres.count, [&](int centre) {
    if (centre == label || distance<Team>(data, row, centres[centre]) > limit) return;
    const Scaled<T> found = precise_distance<Team>(data, row, centres[centre]);
    int sign = label < 0 ? -1 : compare_precisely(found, least, centres.columns);
    if (sign == 0) sign = compare_exactly<Team>(data.rows, row, centres[centre], centres[label]);
    if (sign < 0 || (sign == 0 && centre < label)) {
      least = found;
      label = centre;
    }
  });
  return label;
}

// The candidate that is nearest in exact arithmetic; of equally near ones, the lowest.
template <class Team, class T, class Candidates>
SMALT_OUTLINED int nearest(const Data<T>& data, i64 row, const Centres<T>& centres,
                           const Candidates& candidates) {
  const TwoNearest<T> two = two_nearest<Team>(data, row, centres, candidates);
  if (two.is_decisive()) return two.label;
  return nearest_of_close<Team>(data, row, centres, candidates, two.best);
}

}  // namespace smalt::kmeans
