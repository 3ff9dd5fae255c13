// What a search reports, and the kernels that turn labels into distances and into their sum.
#pragma once

#include "kernels/kmeans/codebook/scores.hpp"

namespace smalt::kmeans {

// Whether the values in these columns of a row are all finite.
template <class T>
SMALT_INLINE bool are_finite(const Matrix& rows, i64 row, Range<int> columns) {
  typename Real<T>::Bits largest = 0;
  with_usual_type<T>(rows, [&](const Matrix& matrix) {
    for (const int column : columns) {
      largest = max(largest, magnitude_bits(element<T>(matrix, row, column)));
    }
  });
  return is_finite(bit_cast<T>(largest));
}

// Whether a distance() has lost nothing to underflow or overflow.
template <class T>
SMALT_INLINE bool is_in_range(T square, int columns) {
  return square > least_reliable_square<T>(columns) && is_finite(square);
}

template <class T>
struct Results {
  Matrix indices;    // Rows x k, of int32 or int64.
  Matrix distances;  // The same shape, of T; or without rows.
  // For the cosine metric, whose rows have been scaled to unit length: which ones were all zeros.
  View<const u8> is_zero;
  View<i32> nonfinite_flag;  // If present, it is set for a row that is not finite.

  constexpr int k() const { return static_cast<int>(indices.columns); }
  constexpr bool has_distances() const { return distances.rows != 0; }
  constexpr bool is_cosine() const { return !is_zero.empty(); }
  SMALT_INLINE bool has_no_direction(i64 row) const { return is_cosine() && is_zero[row] != 0; }

  // The distance to report, from a distance() that is in range.
  SMALT_INLINE T reported(T square, T scale) const {
    const T unscale = power_of_two<T>(-leading_exponent(scale));
    return is_cosine() ? square * unscale * unscale / 2 : sqrt(square) * unscale;
  }
  // The same for a pair whose distance() is not.
  template <class Team>
  SMALT_INLINE T remeasured(const Query<T>& query, i64 row, int centre) const {
    const T root = precise_distance<Team>(query.data, row, query.centres[centre]).root();
    return is_cosine() ? root * root / 2 : root;
  }

  SMALT_INLINE void write(i64 row, int place, int centre, T distance) const {
    if (indices.dtype == DType::int32) {
      indices.values<i32>()[indices.offset(row, place)] = centre;
    } else {
      indices.values<i64>()[indices.offset(row, place)] = centre;
    }
    if (has_distances()) distances.values<T>()[distances.offset(row, place)] = distance;
  }
  // Its cosine with every centre counts as zero.
  SMALT_INLINE void write_without_direction(i64 row, int place) const {
    write(row, place, place, 1);
  }
  SMALT_INLINE void write_nonfinite(const Group& group, i64 row, int place) const {
    write(row, place, -1, static_cast<T>(bit_cast<float>(0x7fc00000U)));
    if (place == 0 && !nonfinite_flag.empty()) group.atomic_max(nonfinite_flag, 0, 1);
  }
};

// Completes a search for k = 1 whose labels an Assigner has found.
template <class T, class Team = Solo>
struct ReportLabels : Query<T> {
  static constexpr const char* kHeader = "kernels/kmeans/codebook/results.hpp";
  using Query<T>::centres;
  using Query<T>::data;

  View<const i32> labels;  // They may be the results' own indices.
  Results<T> results;

  void operator()(Group& group) const {
    for (const i64 row : team_items<Team>(group, labels.size())) {
      const bool leads = Team::rank() == 0;
      const int label = labels[row];
      const T square = this->template measure<Team>(row, label);
      if (results.has_no_direction(row)) {
        if (leads) results.write_without_direction(row, 0);
      } else if (is_finite(square) || is_finite_row(row)) {
        const T found = is_in_range(square, data.columns())
                            ? results.reported(square, data.scale)
                            : results.template remeasured<Team>(*this, row, label);
        if (leads) results.write(row, 0, label, found);
      } else if (leads) {
        results.write_nonfinite(group, row, 0);
      }
    }
  }

 private:
  SMALT_INLINE bool is_finite_row(i64 row) const {
    const bool own = are_finite<T>(data.rows, row, team_columns<Team>(data.columns()));
    return team_max<Team, int>(own ? 0 : 1) == 0;
  }
};

// A sum of weighted squared distances. The terms that are far from both ends of T's range, which
// are nearly always all, are added in T and carry data.scale squared. The rest are unscaled.
template <class T>
struct Inertia {
  Wide<T> ordinary;
  Scaled<T> extreme;
};

// The inertia of each span of labelled rows. A weight that is not finite makes it NaN.
template <class T, class Team = Solo>
struct SumInertia : Query<T> {
  static constexpr const char* kHeader = "kernels/kmeans/codebook/results.hpp";
  static constexpr i64 kSpan = 512;
  using Query<T>::centres;
  using Query<T>::data;

  View<const i32> labels;
  View<Inertia<T>> sums;

  void operator()(Group& group) const {
    const Spans spans{labels.size(), kSpan};
    const T least = least_reliable_square<T>(data.columns());
    const T most = power_of_two<T>(Real<T>::kBias - 16);
    for (const i64 span : group.tasks(spans.count())) {
      T high = 0;
      T low = 0;
      Scaled<T> extreme{};
      for (const i64 slot : team_rows<Team>(group, spans.size(span))) {
        const i64 row = spans.first(span) + slot;
        const T weight = data.weight(row);
        if (weight == 0) continue;
        const int label = labels[row];
        const T square = this->template measure<Team>(row, label);
        const T term = square * weight;
        if (square > least && abs(term) > least && abs(term) < most) {
          const Wide<T> sum = Wide<T>::sum(high, Team::rank() == 0 ? term : 0);
          high = sum.high;
          low += sum.low;
        } else {
          const Scaled<T> exact = precise_distance<Team>(data, row, centres[label]);
          if (Team::rank() != 0) continue;
          extreme += Scaled<T>::of(exact.value, exact.exponent) * Scaled<T>::of({weight, 0});
        }
      }
      const Inertia<T> total{group.sum(Wide<T>::sum(high, low)), group.sum(extreme)};
      if (group.rank() == 0) sums[span] = total;
    }
  }
};

}  // namespace smalt::kmeans
