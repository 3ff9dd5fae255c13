// What every fast search shares. A filter scores centres by |c|^2 / 2 - x.c, on rounded copies in a
// centred frame, and hands nearest() those whose score its error bound cannot rule out.
#pragma once

#include "kernels/kmeans/assign.hpp"

namespace smalt::kmeans {

// Puts a typical row at a distance of about 16 from the origin. Outliers do not move it.
template <class T>
struct Frame {
  View<const T> origin;
  T scale;

  SMALT_INLINE T operator()(T value, int column) const { return (value - origin[column]) * scale; }
};

// The most that any centre in range has of each.
template <class S>
struct CentreExtremes {
  S norm;
  S residual;
};

// S is the type of the scores. Norms are those of the rounded copies, and a residual is the
// distance from a copy to its original.
template <class S>
struct FilterBound {
  S accumulation;  // A score's error, relative to |c|^2 / 2 + |x||c|.
  S rounding;      // A residual, relative to its norm.
  S floor;         // What underflow can add to either.
  S range;         // A centre of greater norm is replaced by padding, which scores range^2.
  S root;          // Of `accumulation`.
  S margin;        // Twice the root of `floor`.

  static FilterBound of(S accumulation, S rounding, S floor, S range) {
    return {accumulation, rounding, floor, range, sqrt(accumulation), 2 * sqrt(floor)};
  }
  // For copies and fused or separate products in S itself.
  static FilterBound native(i64 columns) {
    return of(static_cast<S>(columns + 8) * Real<S>::kEpsilon * S{0.625F}, Real<S>::kEpsilon,
              power_of_two<S>(40 - Real<S>::kBias), power_of_two<S>(Real<S>::kBias / 2 - 8));
  }
  // Otherwise threshold() does not hold.
  bool is_usable() const { return 8 * root <= 1; }

  // No centre that scores above this is as near as the one that scores `best`.
  //
  // A rival is no farther from the row than that one is, which bounds its norm and with it the
  // errors; so one distant centre does not blunt the filter. By the triangle inequality, rounding
  // changes the difference of two distances by at most `slip`.
  SMALT_INLINE S threshold(S best, S norm, S residual, CentreExtremes<S> centres) const {
    const S gap = sqrt(max(norm * norm + 2 * best, S{0}));
    const S reach = (norm + gap) * (S{1.004F} + 4 * root) + margin;
    const S rival = min(reach, centres.norm);
    const S error = accumulation * rival * (rival / 2 + norm) + floor;
    const S slip = 2 * (residual + min(rounding * rival, centres.residual) + floor);
    const S limit = best + 2 * error + slip * (gap + 3 * root * reach + margin + slip);
    return reach < range ? limit : infinity<S>();  // Also if anything was NaN.
  }
  SMALT_INLINE S threshold(S best, S norm) const {
    return threshold(best, norm, rounding * norm, {range, range});
  }

  // Makes every score of a row positive: a true one is at least -norm^2 / 2, and the errors of a
  // usable bound stay below the rest.
  SMALT_INLINE S lift(S norm) const { return S{0.5625F} * norm * norm + margin; }

  // Where `rounding` bounds every residual: the runner-up is at least this much farther than the
  // winner, in the frame's units. Until the centres have moved that far, the row keeps its label.
  //
  // A centre at distance d has a norm of at most norm + d. So d^2 is found to within
  // accumulation * (10 norm^2 + 3 d^2), and the residuals change d by rounding * (2 norm + d).
  SMALT_INLINE S lead(S best, S second, S norm) const {
    const S doubt = 10 * accumulation * norm * norm;
    const S near = sqrt(max(norm * norm + 2 * best + doubt, S{0}));
    const S far = min(sqrt(max(norm * norm + 2 * second - doubt, S{0})), range - norm);
    return far - near - (3 * accumulation + rounding) * (5 * norm + near + abs(far)) - 2 * margin;
  }
};

// Writes the centres for a filter in T: negated framed coordinates and then half the squared norm,
// at [centre / interleave][column][centre % interleave].
template <class T>
struct FrameCentres {
  static constexpr const char* kHeader = "kernels/kmeans/filter.hpp";

  Pass<T> pass;
  Frame<T> frame;
  T range;
  int interleave;
  int pitch;  // More than the columns.
  View<T> framed;

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    const int columns = pass.centres.columns;
    for (const i64 centre : group.items(framed.size() / pitch)) {
      const i64 first = centre / interleave * interleave * pitch + centre % interleave;
      const auto point = pass.centres[min(static_cast<int>(centre), pass.centres.count - 1)];
      Wide<T> square{};
      for (int column = 0; column < columns; ++column) {
        const T value = frame(point(column), column);
        framed[first + i64{column} * interleave] = -value;
        square += value * value;
      }
      const bool real = centre < pass.centres.count && square.high < range * range;
      for (int column = real ? columns : 0; column < pitch; ++column) {
        framed[first + i64{column} * interleave] = 0;
      }
      framed[first + i64{columns} * interleave] = real ? square.high / 2 : range * range;
    }
  }
};

}  // namespace smalt::kmeans
