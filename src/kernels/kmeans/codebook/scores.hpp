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

  // distance(), or the team's own if it has one with the same bound on its error.
  template <class Team>
  SMALT_INLINE T measure(i64 row, int centre) const {
    if constexpr (requires { typename Team::HasOwnDistance; }) {
      return Team::distance(data, row,
                            centres.values.slice(i64{centre} * centres.columns, centres.columns));
    } else {
      return distance<Team>(data, row, centres[centre]);
    }
  }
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

// The neighbouring scores that a member loads or stores at once.
struct alignas(16) ScoreVector {
  static constexpr int kSize = target::Member::kSerial ? 16 : 4;
  float values[kSize];

  // A GPU loads a whole vector only if it is copied, and a CPU would copy it through memory.
  template <class Vectors>
  static SMALT_INLINE decltype(auto) read(const Vectors& vectors, int at) {
    if constexpr (target::Member::kSerial) {
      return vectors[at];
    } else {
      const ScoreVector copy = vectors[at];
      return ScoreVector(copy);
    }
  }
};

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

  SMALT_INLINE View<ScoreVector> of(i64 row) const {
    return values.slice(row * pitch, pitch).as<ScoreVector>();
  }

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
    // A team of one has so little to do for a pair that it takes a vector's worth.
    constexpr int kTaken = Team::kSize == 1 ? ScoreVector::kSize : 1;
    const auto rows = static_cast<u32>(data.rows.rows);
    for (const i64 item : team_items<Team>(group, pairs() / kTaken)) {
      // A run of centres meets every row before the next run, so each is read from memory once.
      const u32 pair = static_cast<u32>(item) * kTaken;
      const u32 visit = pair / Scores::kPadding;
      const i64 row = visit % rows;
      const u32 first = visit / rows * Scores::kPadding + pair % Scores::kPadding;
      ScoreVector found;
      for (int i = 0; i < kTaken; ++i) {
        const auto centre = static_cast<int>(first + i);
        const T square = this->template measure<Team>(row, min(centre, centres.count - 1));
        found.values[i] = centre < centres.count ? static_cast<float>(square) : infinity<float>();
      }
      if constexpr (Team::kSize == 1) {
        scores.of(row)[first / kTaken] = found;
      } else if (Team::rank() == 0) {
        scores.values[row * scores.pitch + first] = found.values[0];
      }
    }
  }
};

}  // namespace smalt::kmeans
