// The error bound that every fast search shares. docs/internals/kmeans.md derives it, in the steps
// that the comments here cite.
//
// A filter gives centre c the score |c|^2 / 2 - x.c for row x. That orders the centres as their
// distances do, and is a GEMM. It is computed in low precision, on rounded copies of the points, so
// it cannot choose the label. It only rules out the centres that score above
// FilterBound::threshold, and nearest() decides among the survivors.
#pragma once

#include "kernels/kmeans/assign.hpp"

namespace smalt::kmeans {

// The coordinates in which filters work. A score's error grows with the points' norms, so the
// origin is put in the middle of the rows, and the scale, a power of two, puts a typical row at a
// distance of about 16. Outliers move neither.
template <class T>
struct Frame {
  View<const T> origin;
  T scale;

  SMALT_INLINE T operator()(T value, i64 column) const { return (value - origin[column]) * scale; }
};

// The largest norm and the largest residual among the centres that are in range.
template <class S>
struct CentreExtremes {
  S norm;
  S residual;
};

// The bound's constants. Each is a value that the derivation needs, rounded up.

// A multiply-add errs by up to half an epsilon. A quarter more covers errors that compound.
inline constexpr float kEpsilonsPerProduct = 0.625F;
// Roundings that belong to no column: in a centre's squared norm, and in the threshold itself.
inline constexpr int kExtraRoundings = 8;
// A native filter's floor is 2^this above the subnormal numbers, and its range 2^this below the
// norms whose squares overflow.
inline constexpr int kFloorHeadroomBits = 40;
inline constexpr int kRangeHeadroomBits = 8;
// The constants below hold while root_accumulation is at most 1 / this.
inline constexpr int kLeastInverseRoot = 8;
// Step 1: a score's error changes a distance by at most this many root_accumulation * norm_bound.
inline constexpr int kDistanceErrorPerRoot = 3;
// Step 2: how far a rival's norm can exceed the triangle inequality's limit, relatively. Four
// float16 residuals need a factor of 1.002, and the scores' errors 2.8 root_accumulation more.
inline constexpr float kNormGrowthFromRounding = 1.004F;
inline constexpr int kNormGrowthPerRoot = 4;
// No computed score is below -0.533 norm^2 - floor.
inline constexpr float kOffsetPerSquaredNorm = 0.5625F;
// A squared distance D^2 that comes from a score errs by at most accumulation times
// (kSquareErrorFromNorm * norm^2 + kSquareErrorFromDistance * D^2).
inline constexpr int kSquareErrorFromNorm = 10;
inline constexpr int kSquareErrorFromDistance = 3;
// A difference of two distances has four residuals, each of which grows with the row's norm.
inline constexpr int kNormsPerGap = 5;

// What a filter promises about its arithmetic, and what follows from that. S is the type of the
// scores. A norm is that of a rounded copy, and a residual is the distance from a copy to its
// original. Both are in the frame's units.
template <class S>
struct FilterBound {
  S accumulation;  // Bounds a score's error, relative to |c|^2 / 2 + |x||c|.
  S rounding;      // Bounds a residual, relative to the copy's norm.
  S floor;         // Bounds what underflow adds to a score's error, or to a residual.
  S range;         // A centre of this norm or more is replaced by padding, which scores range^2.
  S root_accumulation;  // What `accumulation` does to a distance, which is a score's root.
  S distance_floor;     // The same for `floor`.

  static FilterBound of(S accumulation, S rounding, S floor, S range) {
    return {accumulation, rounding, floor, range, sqrt(accumulation), 2 * sqrt(floor)};
  }
  // For a filter whose copies and products, fused or not, are in S itself.
  static FilterBound native(i64 columns) {
    return of(
        static_cast<S>(columns + kExtraRoundings) * Real<S>::kEpsilon * S{kEpsilonsPerProduct},
        Real<S>::kEpsilon, power_of_two<S>(kFloorHeadroomBits - Real<S>::kBias),
        power_of_two<S>(Real<S>::kBias / 2 - kRangeHeadroomBits));
  }
  // False if there are so many columns that the functions below do not hold.
  bool is_usable() const { return kLeastInverseRoot * root_accumulation <= 1; }

  // Every rival, which is a centre that is truly as near as the best-scoring one, scores at most
  // this. `best` is that score or any number above it; `norm` and `residual` are the row's. `Quick`
  // saves a few operations, and gives a looser threshold for a row that is far from every centre.
  template <bool Quick = false>
  SMALT_INLINE S threshold(S best, S norm, S residual, CentreExtremes<S> centres) const {
    // Step 1: the distance that the best score stands for.
    const S best_distance = sqrt(max(multiply_add(S{2}, best, norm * norm), S{0}));
    // Step 2: a rival lies within that distance of the row, which bounds its norm. The errors below
    // grow with this norm, so one far-off centre does not loosen the threshold for every row.
    const S norm_bound = (norm + best_distance) *
                             (S{kNormGrowthFromRounding} + kNormGrowthPerRoot * root_accumulation) +
                         distance_floor;
    const S rival_norm = min(norm_bound, centres.norm);
    // Step 3: the error of each of the two scores, and how much farther than the best-scoring
    // centre a rival can appear because the three points were rounded.
    const S score_error =
        multiply_add(accumulation * rival_norm, multiply_add(rival_norm, S{0.5}, norm), floor);
    const S centre_residual = min(rounding * rival_norm, centres.residual) + floor;
    const S displacement = 2 * (residual + centre_residual);
    const S reach = best_distance + kDistanceErrorPerRoot * root_accumulation * norm_bound +
                    distance_floor + displacement;
    // The row's residual moves both scores alike, but for its product with the centres' difference.
    const S rounded =
        Quick ? displacement * reach
              : 2 * (centre_residual * reach + residual * min(reach, rival_norm + displacement));
    const S limit = multiply_add(S{2}, score_error, best) + rounded;
    // If a rival could have been replaced by padding, or anything was NaN, nothing is ruled out.
    return norm_bound < range ? limit : infinity<S>();
  }
  // For a filter that measures neither residuals nor the centres' extremes.
  SMALT_INLINE S threshold(S best, S norm) const {
    return threshold<true>(best, norm, rounding * norm, {range, range});
  }

  // Adding this makes every score of a row positive, so that their bits order as integers. An exact
  // score is at least -norm^2 / 2, and the rest covers the errors.
  SMALT_INLINE S score_offset(S norm) const {
    return S{kOffsetPerSquaredNorm} * norm * norm + distance_floor;
  }

  // Hamerly's lower bound on the distance to every other centre, minus his upper bound on the
  // distance to the best one, from the two least scores. See HamerlyBounds. It is for filters in
  // which `rounding` bounds the row's residual too.
  SMALT_INLINE S hamerly_gap(S best, S second, S norm) const {
    const S square_error = kSquareErrorFromNorm * accumulation * norm * norm;
    return gap_beyond(sqrt(max(norm * norm + 2 * best + square_error, S{0})), second, norm);
  }
  // The same from that upper bound itself, for the centres that score `second` or more.
  SMALT_INLINE S gap_beyond(S upper, S second, S norm) const {
    const S square_error = kSquareErrorFromNorm * accumulation * norm * norm;
    // A centre that padding replaced may be as near as range - norm.
    const S lower = min(sqrt(max(norm * norm + 2 * second - square_error, S{0})), range - norm);
    return lower - upper -
           (kSquareErrorFromDistance * accumulation + rounding) *
               (kNormsPerGap * norm + upper + abs(lower)) -
           2 * distance_floor;
  }
};

// Writes the GEMM's centre operand for a filter that works in T. Each centre has its negated
// coordinates in the frame, then half its squared norm, with which the accumulator starts. The
// layout is [centre / interleave][column][centre % interleave]. Centres that are out of range or
// past the count become padding: all zeros, with a score of range^2.
template <class T>
struct FrameCentres {
  static constexpr const char* kHeader = "kernels/kmeans/filter.hpp";

  Pass<T> pass;
  Frame<T> frame;
  T range;
  int interleave;
  int pitch;  // Values for each centre: at least one more than the columns.
  View<T> framed;

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    const int columns = pass.centres.columns;
    const Matrix points =
        Matrix::row_major(pass.centres.values.data(), pass.centres.count, columns);
    for (const i64 centre : group.items(framed.size() / pitch)) {
      const i64 first = centre / interleave * interleave * pitch + centre % interleave;
      T highs[kVectorWidth] = {};
      T lows[kVectorWidth] = {};
      for_each_column<Solo, T>(
          points, min(centre, points.rows - 1), [&](int lane, T raw, i64 column) {
            const T value = frame(raw, column);
            const Wide<T> sum = Wide<T>{highs[lane], lows[lane]} + Wide<T>{value * value, 0};
            highs[lane] = sum.high;
            lows[lane] = sum.low;
          });
      const Wide<T> square = sum_of_lanes(highs, lows, columns);
      const bool real = centre < pass.centres.count && square.high < range * range;
      const auto point = pass.centres[static_cast<int>(min(centre, points.rows - 1))];
      for (i64 column = 0; column < (real ? columns : 0); ++column) {
        framed[first + column * interleave] = -frame(point(column), column);
      }
      for (i64 column = real ? columns : 0; column < pitch; ++column)
        framed[first + column * interleave] = 0;
      framed[first + i64{columns} * interleave] = real ? square.high / 2 : range * range;
    }
  }
};

}  // namespace smalt::kmeans
