// The filter of pooled seeding. It marks every pair of a row and a candidate in which the candidate
// may be nearer to the row than all the seeds are. Only marked pairs are ever measured.
#pragma once

#include "kernels/kmeans/filter.hpp"
#include "kernels/kmeans/seeding/masses.hpp"

namespace smalt::kmeans {

inline constexpr int kMostCandidates = 256;

// A bit for each pair, as [candidate][row / 32]. Bits past the last row are zero.
struct Marks {
  static constexpr int kRowsPerWord = 32;

  View<u32> words;
  i64 pitch;

  constexpr i64 at(i64 candidate, i64 row) const { return candidate * pitch + row / kRowsPerWord; }
  static constexpr u32 bit(i64 row) { return 1U << row % kRowsPerWord; }
};

// What one pass of a filter reads and writes.
struct Marking {
  Data<float> data;
  Centres<float> candidates;
  View<const Square> closest;
  Marks marks;

  // `first` is a multiple of Marks::kRowsPerWord.
  Marking slice(i64 first, i64 count) const {
    Marking part = *this;
    part.data.rows = data.rows.row_range(first, count);
    part.closest = closest.slice(first, count);
    part.marks.words =
        marks.words.slice(marks.at(0, first), marks.words.size() - marks.at(0, first));
    return part;
  }
};

// For a filter with this bound: every candidate that measure() would find nearer to a row than
// `closest` scores at most this. `norm` and `residual` are those of the row's copy, in a frame with
// this scale. docs/internals/seeding.md derives it.
SMALT_INLINE float mark_threshold(const FilterBound<float>& bound, Square closest, float scale,
                                  int columns, float norm, float residual) {
  constexpr float kOwnRoundings = 4 * Real<float>::kEpsilon;
  // How far the row's copy can lie from such a candidate, and the norm of that candidate's copy.
  const float distance =
      sqrt(closest.scaled(scale)) * (1 + square_error(columns)) + residual + bound.distance_floor;
  const float norm_bound = (norm + distance) * (1 + 2 * bound.rounding);
  const float reach = distance + bound.rounding * norm_bound;
  const float limit = (reach - norm) * (reach + norm) / 2 + bound.floor +
                      (2 * bound.accumulation + kOwnRoundings) * norm_bound * norm_bound;
  // If padding may have replaced such a candidate, or anything was NaN, nothing is ruled out.
  const float threshold = norm_bound < bound.range ? limit : infinity<float>();
  return closest.bits == 0 ? -infinity<float>() : threshold;
}

// The portable filter, which takes direct differences. The marks are zero at first.
struct MarkRows {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/marks.hpp";

  Marking marking;
  Points<float> points;  // The candidates, times the data's scale.

  void operator()(Group& group) const {
    const Data<float>& data = marking.data;
    StagedTile<float> tile(group, data);
    const View<float> squares = group.scratch<float>(kPointsPerBatch * tile.rows());
    const Spans tiles{data.rows.rows, tile.rows()};
    for (const i64 task : group.tasks(tiles.count())) {
      const auto count = static_cast<int>(tiles.size(task));
      for (int first = 0; first < points.count; first += kPointsPerBatch) {
        tile.measure(tiles.first(task), count, points, first, squares);
        for (const int slot : group.each(count)) {
          const i64 row = tiles.first(task) + slot;
          const Square closest = marking.closest[row];
          if (closest.bits == 0) continue;
          const float limit = closest.scaled(data.scale) * (1 + 2 * square_error(data.columns())) +
                              least_reliable_square<float>(data.columns());
          for (int point = 0; point < min(kPointsPerBatch, points.count - first); ++point) {
            if (squares[point * tile.rows() + slot] > limit) continue;
            group.atomic_add(marking.marks.words, marking.marks.at(first + point, row),
                             Marks::bit(row));
          }
        }
      }
    }
  }
};

// Lays row-major points out as Points, times a scale.
struct PackPoints {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/marks.hpp";

  Centres<float> from;
  float scale;
  Points<float> to;

  void operator()(Group& group) const {
    for (const i64 item : group.items(i64{round_up(to.count, kQuad)} * to.columns)) {
      const float value = item < from.values.size() ? float{from.values[item]} : 0.0F;
      to.values[to.offset(item / to.columns, item % to.columns)] = value * scale;
    }
  }
};

}  // namespace smalt::kmeans
