// Keeps the float16 copies that the filters of search and seeding multiply.
#pragma once

#include "backends/sycl/kmeans/scores.hpp"
#include "backends/sycl/linalg/matrix_unit.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::intel {

// Each term that a unit makes of a product is one more rounding of the sum.
inline kmeans::FilterBound<float> filter_bound(MatrixUnit::Kind unit, int columns) {
  const auto bound = kmeans::half_bound(columns);
  const float terms = unit == MatrixUnit::Kind::amx ? Amx::kTerms : 1;
  return kmeans::FilterBound<float>::of(terms * bound.accumulation, bound.rounding, bound.floor,
                                        bound.range);
}

// A copy of few columns would be larger than the rows, and few products do not repay it.
inline bool is_filtered(int columns) {
  constexpr int kFewestColumns = 8;
  return columns >= kFewestColumns && filter_bound(MatrixUnit::Kind::amx, columns).is_usable();
}

constexpr i64 in_whole_tiles(i64 points) { return round_up(points, HalfOperands::kRows); }

template <class T>
class HalfCopies {
 public:
  HalfCopies(const kmeans::Job<T>& job, int most_centres)
      : job_(job),
        unit_(MatrixUnit::of(job.queue.device())),
        bound_(filter_bound(unit_.kind, job.data.columns())),
        depth_(kmeans::half_columns(job.data.columns())),
        roundings_(job.queue, in_whole_tiles(job.data.rows.rows)),
        rows_(job.queue, roundings_.size() * blocks_per_point()),
        centres_(job.queue, in_whole_tiles(most_centres) * blocks_per_point()),
        pairs_(job.queue, in_whole_tiles(most_centres) * depth_),
        extremes_(job.queue, 2) {
    round_rows();
  }

  static kmeans::Workspace workspace(int columns, int most_centres) {
    const i64 copy = kmeans::half_columns(columns) * i64{sizeof(Half)};
    const i64 per_row = copy + i64{sizeof(kmeans::RowRounding)};
    return {2 * in_whole_tiles(most_centres) * copy + HalfOperands::kRows * per_row, per_row};
  }

  MatrixUnit unit() const { return unit_; }
  const kmeans::FilterBound<float>& bound() const { return bound_; }
  View<const float> extremes() const { return extremes_.view().template as<const float>(); }
  // As many as run at once.
  i64 groups() const {
    return std::min<i64>(roundings_.size() / HalfOperands::kRows,
                         job_.device().compute_units * HalfOperands::kGroupsPerCore);
  }

  void round_rows() const {
    job_.queue.launch(RoundPoints<T>{job_.data.rows, roundings_.size(), job_.frame, bound_.range,
                                     rows_.view(), roundings_.view()},
                      shape_for_items(job_.device(), roundings_.size(), depth_));
  }

  void round_centres(const kmeans::Centres<T>& centres) {
    clusters_ = centres.count;
    const i64 count = pairs_.size() / depth_;
    job_.queue.fill(extremes_.data(), 0, extremes_.bytes());
    job_.queue.launch(RoundPoints<T>{.points = as_matrix(centres),
                                     .count = count,
                                     .frame = job_.frame,
                                     .range = bound_.range,
                                     .blocks = centres_.view(),
                                     .extremes = extremes_.view()},
                      shape_for_items(job_.device(), count, depth_));
    job_.queue.launch(PairCentres{centres_.view(), pairs_.view(), depth_},
                      shape_for_items(job_.device(), centres_.size(), 8));
  }

  // Of so many rows from `first`, which begins a tile, and of the latest centres.
  HalfOperands operands(i64 first, i64 count) const {
    const i64 padded = in_whole_tiles(count);
    return {rows_.view().template as<u16>().slice(first * depth_, padded * depth_),
            roundings_.view().slice(first, padded), pairs_.view(), clusters_, depth_};
  }

 private:
  i64 blocks_per_point() const { return depth_ / kmeans::HalfBlock::kColumns; }

  const kmeans::Job<T>& job_;
  MatrixUnit unit_;
  kmeans::FilterBound<float> bound_;
  int depth_;
  int clusters_ = 0;
  Buffer<kmeans::RowRounding> roundings_;
  Buffer<kmeans::HalfBlock> rows_;
  Buffer<kmeans::HalfBlock> centres_;
  Buffer<u16> pairs_;
  Buffer<u32> extremes_;
};

}  // namespace smalt::intel
