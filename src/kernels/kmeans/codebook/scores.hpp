// The first step of a search: an estimate, or score, of how near each centre is to each row. Scores
// only rule centres out. A back end's filter makes them by a GEMM, and Scan by direct differences.
#pragma once

#include "kernels/kmeans/half_copy.hpp"

namespace smalt::kmeans {

// What every kernel of a search reads.
template <class T>
struct Query {
  Data<T> data;
  Centres<T> centres;
};

// This team's part of `total` items that the whole launch divides.
template <class Team>
SMALT_INLINE Range<i64> team_items(const Group& group, i64 total) {
  if constexpr (Team::kSize == 1) {
    return group.items(total);
  } else {
    const int teams = group.size() / Team::kSize;
    return {group.index() * teams + group.rank() / Team::kSize, total, group.count() * teams};
  }
}

struct Scores {
  // A row's scores are padded to a multiple of this many, with values that no centre's can exceed.
  static constexpr int kPadding = 16;
  // The rows are padded to a multiple of this many, which a filter may write and nothing reads.
  static constexpr int kRowPadding = 4;

  View<float> values;  // Empty if every centre is to be measured.
  i64 pitch;
  // The rest is a filter's. Without it, the scores are squared distances, whose relative errors are
  // at most those of a plain float32 sum in four lanes.
  View<RowRounding> roundings;
  FilterBound<float> bound;
  CentreExtremes<float> extremes;

  // If k centres score at most `kth`, then each of the k nearest scores at most this. It is not
  // finite for a row that is not.
  SMALT_INLINE float limit(i64 row, int columns, float kth) const {
    const int roundings_in_sum = columns / 4 + kExtraRoundings;
    if (roundings.empty()) return close_limit(kth * (1 + roundings_in_sum * Real<float>::kEpsilon));
    const RowRounding rounding = roundings[row];
    return bound.threshold(kth, rounding.norm, rounding.residual, extremes);
  }
};

// A team measures one pair of a row and a centre. That needs no preparation, and keeps a whole
// device busy with a single row.
template <class T, class Team = Solo>
struct Scan : Query<T> {
  static constexpr const char* kHeader = "kernels/kmeans/codebook/scores.hpp";
  using Query<T>::centres;
  using Query<T>::data;

  Scores scores;

  // Fewer than 2^32.
  constexpr i64 pairs() const { return data.rows.rows * round_up(centres.count, Scores::kPadding); }

  void operator()(Group& group) const {
    const auto rows = static_cast<u32>(data.rows.rows);
    for (const i64 pair : team_items<Team>(group, pairs())) {
      // A run of centres meets every row before the next run, so each is read from memory once.
      const u32 visit = static_cast<u32>(pair) / Scores::kPadding;
      const i64 row = visit % rows;
      const auto centre = static_cast<int>(visit / rows * Scores::kPadding +
                                           static_cast<u32>(pair) % Scores::kPadding);
      const T square =
          centre < centres.count ? distance<Team>(data, row, centres[centre]) : infinity<T>();
      if (Team::rank() == 0) scores.values[row * scores.pitch + centre] = static_cast<float>(square);
    }
  }
};

}  // namespace smalt::kmeans
