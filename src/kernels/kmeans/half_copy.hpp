// The float16 copies of rows and centres that matrix units multiply.
//
// Centres are negated, and two extra columns add |c|^2 / 2, so that the GEMM's result is the score
// |c|^2 / 2 - x.c and the epilogue has nothing to add. One float16 has too few bits for that term,
// so a centre holds it as a coarse and a fine part, and a row holds their units:
//
//   row:     x[0] ...  x[d - 1]   zeros   2^15     2^4
//   centre: -c[0] ... -c[d - 1]   zeros   coarse   fine
//
// With several regions (regions.hpp), each point is measured from its own region's origin, and the
// 14 columns before those two spell the region's number. A row has 2^15 in one column of a pair for
// each bit, and a centre in the other. So their products are all zero if the regions are the same,
// and otherwise add more to the score than any centre in range can have.
#pragma once

#include "kernels/kmeans/filter.hpp"
#include "kernels/kmeans/regions.hpp"

namespace smalt::kmeans {

// What the filter's bound needs to know of a row's copy.
struct alignas(8) RowRounding {
  float norm;
  float residual;
};

// Eight consecutive columns of one point: a 16-byte load or store.
struct alignas(16) HalfBlock {
  static constexpr int kColumns = 8;
  Half values[kColumns];
};

// The GEMM's K: the columns and the two extra ones, in whole matrix instructions.
constexpr int half_columns(int columns) { return round_up(columns + 2, 16); }

inline constexpr int kRegionColumns = 2 * kRegionBits;

// Float16's unit roundoff, and a sixty-fourth more for the rounding of the frame before it.
inline constexpr float kHalfRounding = 0x1.04p-11F;
// Subnormal halves add up to 2^-25 to each coordinate's error, and 2^-21 to the fine part's.
inline constexpr float kHalfFloorPerRootColumn = 0x1p-18F;
// Keeps the coordinates, and a squared norm's coarse and fine parts, finite in float16.
inline constexpr float kHalfRange = 0x1p15F;

// The same with several regions, where it keeps all scores within a region below 2^29.
inline constexpr float kRegionRange = 0x1p14F;

// Matrix units truncate as they accumulate, so the bound allows a whole epsilon for each product.
// A GEMM may start a fresh accumulator for every `block` columns, and add those up outside the
// matrix unit. A product then meets only the roundings of its own block, and one for each block.
inline FilterBound<float> half_bound(int columns, int block = 0) {
  const int padded = half_columns(columns);
  const int roundings = block == 0 ? padded : block + ceil_div(padded, block);
  return FilterBound<float>::of(
      static_cast<float>(roundings + kExtraRoundings) * Real<float>::kEpsilon, kHalfRounding,
      kHalfFloorPerRootColumn * sqrt(static_cast<float>(padded)), kHalfRange);
}

// Makes the copies of `points`, which are rows or centres, and measures their norms and residuals.
// A team rounds one point. Layout::block(point, block, blocks per point) says where in `blocks`
// eight columns go. Points that are out of range, and the padding up to `count`, get zero
// coordinates and an infinite norm. Such a centre scores range^2, and such a row rules out nothing.
template <class T, class Team = Solo, class Layout = void>
struct RoundToHalves {
  Matrix points;
  i64 count;
  Frame<T> frame;
  float range;
  View<HalfBlock> blocks;
  View<RowRounding> roundings;  // For rows.
  View<u32> extremes;           // For centres: the bits of a CentreExtremes, zero at first.
  // If present, the points that have a nonzero here become padding.
  View<const u32> omitted = {};
  // If present, each point's region. The frame then has an origin for each, row by row.
  View<const u8> regions = {};
  // If present, it is set for a point whose copy is not finite, as that of a NaN or infinity is
  // not.
  View<i32> nonfinite_flag = {};

  void operator()(Group& group) const {
    const Spans tasks{count, group.size() / Team::kSize};
    CentreExtremes<float> most{};
    for (const i64 task : group.tasks(tasks.count())) {
      for (const i64 slot : team_rows<Team>(group, tasks.size(task))) {
        const i64 point = tasks.first(task) + slot;
        const RowRounding rounding = round_point(group, point);
        if (!roundings.empty() && Team::rank() == 0) roundings[point] = rounding;
        if (!(rounding.norm < range)) continue;
        most = {max(most.norm, rounding.norm), max(most.residual, rounding.residual)};
      }
    }
    if (extremes.empty()) return;
    most = {group.max(most.norm), group.max(most.residual)};
    if (group.rank() != 0) return;
    group.atomic_max(extremes, 0, bit_cast<u32>(most.norm));
    group.atomic_max(extremes, 1, bit_cast<u32>(most.residual));
  }

 private:
  static constexpr float kCoarseUnit = 0x1p15F;
  static constexpr float kFineUnit = 0x1p4F;
  // The float32 sum behind a residual makes it up to 0.4% too small.
  static constexpr float kResidualSlack = 1.01F;

  // Fills the first or the second of the last two blocks.
  SMALT_INLINE void spell(int region, int which, HalfBlock& block) const {
    const int bits = (extremes.empty() ? region : ~region) >> which * HalfBlock::kColumns / 2;
    SMALT_UNROLL
    for (int i = 0; i < HalfBlock::kColumns; ++i) {
      block.values[i] = Half((bits >> i / 2 & 1) == i % 2 ? kCoarseUnit : 0.0F);
    }
  }

  SMALT_INLINE RowRounding round_point(const Group& group, i64 point) const {
    const auto columns = static_cast<int>(points.columns);
    const int length =
        half_columns(columns + (regions.empty() ? 0 : kRegionColumns)) / HalfBlock::kColumns;
    const i64 source = min(point, points.rows - 1);
    const int region = regions.empty() ? 0 : int{u8{regions[source]}};
    const Matrix origins = Matrix::row_major(frame.origin.data(), region + 1, columns);
    const bool is_row = extremes.empty();
    Wide<float> square{};
    float lost = 0;
    HalfBlock block{};
    // Round the coordinates. The last block is held back, since it needs the norm.
    T next[HalfBlock::kColumns] = {};  // Loaded a step ahead.
    const auto load = [&](const Matrix& matrix, i64 row, int index,
                          T(&values)[HalfBlock::kColumns]) {
      if (index * HalfBlock::kColumns < columns)
        load_columns(matrix, row, index * HalfBlock::kColumns, values);
    };
    load(points, source, Team::rank(), next);
    for (const int index : team_columns<Team>(length)) {
      T values[HalfBlock::kColumns];
      T origin[HalfBlock::kColumns] = {};
      SMALT_UNROLL
      for (int i = 0; i < HalfBlock::kColumns; ++i) values[i] = next[i];
      load(points, source, index + Team::kSize, next);
      load(origins, region, index, origin);
      float block_square = 0;
      SMALT_UNROLL
      for (int i = 0; i < HalfBlock::kColumns; ++i) {
        const auto framed = static_cast<float>((values[i] - origin[i]) * frame.scale);
        const float value = index * HalfBlock::kColumns + i < columns ? framed : 0.0F;
        const float signed_value = is_row ? value : -value;
        block.values[i] = Half(signed_value);
        const float rounded = block.values[i];
        block_square = multiply_add(rounded, rounded, block_square);
        lost = multiply_add(signed_value - rounded, signed_value - rounded, lost);
      }
      square += block_square;
      if (!regions.empty() && index >= length - 2) spell(region, index - (length - 2), block);
      if (index != length - 1) blocks[Layout::block(point, index, length)] = block;
    }
    const float total = team_sum<Team>(square).high;
    const float residual = sqrt(team_sum<Team>(lost));
    const float norm = sqrt(total);
    if (!is_finite(norm) && !nonfinite_flag.empty() && Team::rank() == 0)
      group.atomic_max(nonfinite_flag, 0, 1);
    const bool real =
        point < points.rows && norm < range && (omitted.empty() || omitted[source] == 0);
    // Erase a point that turned out to be out of range.
    for (const int index : team_columns<Team>(real ? 0 : length - 1)) {
      blocks[Layout::block(point, index, length)] = HalfBlock{};
    }
    // The member that holds the last block fills in the two extra columns.
    if (Team::rank() == (length - 1) % Team::kSize) {
      if (!real) block = {};
      const float constant = real ? total / 2 : range * range;
      const Half coarse(is_row ? kCoarseUnit : constant / kCoarseUnit);
      block.values[HalfBlock::kColumns - 2] = coarse;
      block.values[HalfBlock::kColumns - 1] =
          Half(is_row ? kFineUnit : (constant - coarse * kCoarseUnit) / kFineUnit);
      blocks[Layout::block(point, length - 1, length)] = block;
    }
    // The second term covers the roundings before float16: of the frame, and from T to float.
    return {real ? norm : infinity<float>(),
            kResidualSlack * residual + 2 * Real<float>::kEpsilon * norm};
  }
};

}  // namespace smalt::kmeans
