// Judges from a sample whether the rows lie in groups far apart. kernels/kmeans/regions.hpp says
// what a filter does with them. A wrong answer costs time, but never changes a label.
#pragma once

#include <optional>

#include "kernels/kmeans/half_copy.hpp"
#include "kmeans/algorithm/source.hpp"

namespace smalt::kmeans {

template <class T>
struct Regions {
  std::vector<T> origins;  // Row-major. Any two are at least 2.5 ranges apart.
  T scale;                 // In place of the frame's.
  float range;             // In place of the filter's.

  T reach() const { return range * T{1.1F}; }  // For FindRegions.
};

// Rows from all over a job's, on the host.
template <class T>
class RowSample {
 public:
  RowSample(const Job<T>& job, i64 count) : columns_(job.data.columns()), scale_(job.data.scale) {
    constexpr u64 kJitter = 0x9e3779b97f4a7c15;  // Even steps would miss groups that alternate.
    const i64 rows = job.data.rows.rows;
    std::vector<i64> indices(std::min(count, rows));
    const i64 step = rows / std::ssize(indices);
    for (i64 i = 0; i < std::ssize(indices); ++i) {
      indices[i] = i * rows / std::ssize(indices) + static_cast<i64>(i * kJitter >> 33) % step;
    }
    if (job.device().uses_host_memory) {
      values_.resize(indices.size() * columns_);
      for (i64 i = 0; i < size(); ++i)
        widen(job.data.rows, indices[i], 0, columns_, &values_[i * columns_]);
      return;
    }
    const Buffer<i64> on_device(job.queue, indices);
    const Buffer<T> gathered(job.queue, on_device.size() * columns_);
    job.queue.launch(GatherRows<T>{job.data.rows, on_device.view(), gathered.view()},
                     shape_for_items(job.device(), gathered.size()));
    values_ = gathered.to_host();
  }

  i64 size() const { return std::ssize(values_) / columns_; }
  std::span<const T> row(i64 index) const {
    return {&values_[index * columns_], &values_[index * columns_] + columns_};
  }

  // The squared distance in the caller's units, or zero if it is too small to know.
  Total square(i64 one, i64 other) const {
    const Data<T> data{Matrix::row_major(values_.data(), size(), columns_), {}, scale_, 1};
    const T scaled = distance<Solo>(data, one, PointAt<T>{{row(other).data(), columns_}});
    return scaled > least_reliable_square<T>(columns_) ? Total{scaled} / scale_ / scale_ : 0;
  }

 private:
  int columns_;
  T scale_;
  std::vector<T> values_;
};

template <class T>
[[gnu::cold]] std::optional<Regions<T>> find_regions(const Job<T>& job) {
  constexpr i64 kGlanceRows = 32;
  constexpr Total kFarSquared = 12 * 12;  // Of the groups' distance over their diameter.

  // Even of a hundred groups, some two of a few rows are likely to share one.
  const RowSample<T> glance(job, kGlanceRows);
  Total closest = infinity<T>();
  Total widest = 0;
  for (i64 one = 0; one < glance.size(); ++one) {
    for (i64 other = 0; other < one; ++other) {
      const Total square = glance.square(one, other);
      if (square > 0) closest = std::min(closest, square);
      widest = std::max(widest, square);
    }
  }
  if (!(widest > kFarSquared * closest) || !std::isfinite(widest)) return std::nullopt;

  // A farthest-first traversal: the row that is farthest from the origins becomes the next. That
  // distance falls sharply once every group has an origin.
  const RowSample<T> sample(job, 4 * kMostRegions);
  std::vector<Total> squares(sample.size(), std::numeric_limits<Total>::infinity());
  std::vector<std::size_t> homes(sample.size());
  std::vector<T> origins;
  std::vector<i64> chosen;
  std::optional<Regions<T>> found;
  for (i64 next = 0;
       std::ssize(chosen) < kMostRegions && squares[next] > kFarSquared * closest / 4;) {
    const Total separation = squares[next];
    std::vector<Total> apart;
    apart.reserve(chosen.size());
    for (const i64 origin : chosen) apart.push_back(sample.square(next, origin));
    for (i64 row = 0; row < sample.size(); ++row) {
      if (!chosen.empty() && apart[homes[row]] > 4 * squares[row]) continue;  // It is no nearer.
      const Total square = sample.square(row, next);
      if (square < squares[row]) homes[row] = chosen.size();
      squares[row] = std::min(squares[row], square);
    }
    chosen.push_back(next);
    origins.insert(origins.end(), sample.row(next).begin(), sample.row(next).end());
    next = std::ranges::max_element(squares) - squares.begin();
    if (!std::isfinite(separation) || squares[next] == 0 ||
        separation < kFarSquared * squares[next])
      continue;
    const T scale = frame_scale(scale_for<T>(std::sqrt(squares[next]), kFrameRadiusBits));
    const Total range = std::min<Total>(std::sqrt(separation) * scale * 0.399L, kRegionRange);
    found = Regions<T>{origins, scale, static_cast<float>(range)};
  }
  return found;
}

}  // namespace smalt::kmeans
