// The exact distances of pooled seeding, between float32 points of any size.
#pragma once

#include "kernels/kmeans/distances.hpp"

namespace smalt::kmeans {

// A squared distance, as a floating-point number without a sign and with ten bits of exponent.
// Those hold the distance between any two float32 rows. Squares order as their bits do.
struct Square {
  static constexpr int kFractionBits = 22;
  static constexpr int kBias = 383;
  static constexpr int kFarExponent = 300;

  u32 bits;

  // Beyond every distance. It is a row's distance to the seeds while there are none.
  static constexpr Square far() { return {u32{kFarExponent + kBias} << kFractionBits}; }
  // value * 2^exponent, for a value that is zero or normal.
  static SMALT_INLINE Square of(float value, int exponent) {
    const auto rebias = static_cast<u32>(exponent + kBias - Real<float>::kBias) << kFractionBits;
    return {value == 0 ? 0 : (bit_cast<u32>(value) + 1) / 2 + rebias};
  }

  constexpr bool operator<(Square other) const { return bits < other.bits; }
  // The square is digits() * 2^exponent().
  constexpr u32 digits() const {
    return bits == 0 ? 0 : bits % (1U << kFractionBits) + (1U << kFractionBits);
  }
  constexpr int exponent() const {
    return static_cast<int>(bits >> kFractionBits) - kBias - kFractionBits;
  }
  // Of the distance times `scale`, which is a power of two. It may overflow or underflow.
  SMALT_INLINE float scaled(float scale) const {
    return times_power_of_two(static_cast<float>(digits()),
                              exponent() + 2 * leading_exponent(scale));
  }
};

// Bounds the relative error of a Square from measure(), or of a distance from StagedTile.
SMALT_INLINE float square_error(int columns) {
  const int roundings = columns / 16 + 80;
  return static_cast<float>(roundings) * Real<float>::kEpsilon;
}

// Sums the squares of a row's differences from a point. Both are multiplied by `before` ahead of
// the subtraction, and the difference by `after`. The order of the sum depends on the team and the
// number of columns, but not on how the rows are stored.
struct SquareSummer {
  const Matrix& rows;
  i64 row;
  View<const float> point;
  float before;
  float after;

  template <class Team>
  SMALT_INLINE float sum() const {
    // Partial sums of a few dozen terms keep long rows accurate.
    constexpr int kBlock = target::Member::kSerial ? 512 : 256 * Team::kSize;
    const auto columns = static_cast<int>(rows.columns);
    const int whole = columns / kQuad * kQuad;
    float total = 0;
    for (int first = 0; first < whole; first += kBlock) {
      const int end = min(first + kBlock, whole);
      if constexpr (target::Member::kSerial) {
        float buffer[kBlock];
        total += in_vectors(row_values(rows, row, first, end - first, buffer), first, end - first);
      } else {
        total += in_quads<Team>(first / kQuad, end / kQuad);
      }
    }
    for (const int column : Range(whole + Team::rank(), columns, Team::kSize))
      total = add(element<float>(rows, row, column), point[column], total);
    return team_sum<Team>(total);
  }

 private:
  using Quad = Points<float>::Quad;

  SMALT_INLINE float add(float value, float coordinate, float sum) const {
    const float difference = multiply_add(value, before, -coordinate * before) * after;
    return multiply_add(difference, difference, sum);
  }

  SMALT_INLINE float in_vectors(const float* values, i64 first, i64 count) const {
    const auto add_all = [&]<int Width>(float (&sums)[Width], i64& at) {
      for (; at + Width <= count; at += Width) {
        SMALT_VECTORISE
        for (int i = 0; i < Width; ++i)
          sums[i] = add(values[at + i], point[first + at + i], sums[i]);
      }
    };
    i64 done = 0;
    float quad[kQuad] = {};
    if (count >= kVectorWidth) {
      float sums[kVectorWidth] = {};
      add_all(sums, done);
      SMALT_UNROLL
      for (int i = 0; i < kVectorWidth; ++i) quad[i % kQuad] += sums[i];
    }
    add_all(quad, done);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
  }

  // Members take quads of columns in turn, each in one load if the rows are aligned for that.
  template <class Team>
  SMALT_INLINE float in_quads(int first, int end) const {
    const auto add_all = [&]<int InFlight>(const auto& ours, const auto& theirs) {
      float sums[kQuad] = {};
      for (const int base : Range(first + Team::rank(), end, InFlight * Team::kSize)) {
        Quad values[InFlight];
        SMALT_UNROLL
        for (int step = 0; step < InFlight; ++step)
          values[step] = ours(min(base + step * Team::kSize, end - 1));
        SMALT_UNROLL
        for (int step = 0; step < InFlight; ++step) {
          if (base + step * Team::kSize >= end) break;
          const Quad coordinates = theirs(base + step * Team::kSize);
          for (int i = 0; i < kQuad; ++i)
            sums[i] = add(values[step].values[i], coordinates.values[i], sums[i]);
        }
      }
      return (sums[0] + sums[2]) + (sums[1] + sums[3]);
    };
    const u64 offsets = reinterpret_cast<u64>(rows.data) / sizeof(float) | rows.row_stride;
    if (is_usual<float>(rows) && (offsets | rows.columns) % kQuad == 0) {
      const auto ours = rows.values<const float>().slice(rows.offset(row, 0), rows.columns);
      return add_all.template operator()<4>(
          [&](int at) -> Quad { return ours.as<const Quad>()[at]; },
          [&](int at) -> Quad { return point.as<const Quad>()[at]; });
    }
    const auto quads_of = [](const auto& value) {
      return [value](int at) {
        Quad quad;
        for (int i = 0; i < kQuad; ++i) quad.values[i] = value(at * kQuad + i);
        return quad;
      };
    };
    return add_all.template operator()<1>(
        quads_of([&](int column) { return element<float>(rows, row, column); }),
        quads_of([&](int column) -> float { return point[column]; }));
  }
};

// The squared distance from a row to a point, by direct differences. If it leaves float32's range,
// one fixed scale brings it back, whatever the values are.
template <class Team>
SMALT_OUTLINED Square measure(const Matrix& rows, i64 row, View<const float> point) {
  constexpr int kShrink = -88;
  constexpr int kGrow = 90;
  for (int shift = 0;;) {
    const float sum = SquareSummer{rows, row, point, power_of_two<float>(min(shift, 0)),
                                   power_of_two<float>(max(shift, 0))}
                          .sum<Team>();
    const bool is_reliable =
        is_finite(sum) && sum > least_reliable_square<float>(static_cast<int>(rows.columns));
    if (is_reliable || shift != 0) return Square::of(sum, -2 * shift);
    shift = is_finite(sum) ? kGrow : kShrink;
  }
}

}  // namespace smalt::kmeans
