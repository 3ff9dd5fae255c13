// From rays to samples. A ray's candidates are its steps in occupied cells, and its samples are the
// candidates that light from the camera still reaches. Both are packed, ray after ray.
#pragma once

#include "occupancy.hpp"

// Each stretch of this many steps is marched by itself, so that a few thousand rays fill a GPU.
inline constexpr int kStretch = 32;

// Calls visit(point, reach) for each candidate in one stretch of a ray.
template <class Visit>
void march(const Ray& ray, int stretch, float growth, smalt::View<const float> cells, int side,
           float threshold, const Visit& visit) {
  const int cascades = static_cast<int>(cells.size()) / (side * side * side);
  float reach = ray.first * smalt::pow(1 + growth, float(stretch * kStretch));
  for (int step = 0; step < kStretch && reach < ray.last; ++step, reach *= 1 + growth) {
    const Vector point = ray.origin + ray.direction * (reach - 1);
    // A step's length is in proportion to its reach, and so is what a density does in it.
    if (cells[cell_at(point, side, cascades)] * reach >= threshold) visit(point, reach);
  }
}

struct CountCandidates {
  smalt::View<const float> rays;
  smalt::View<const int> tally;
  smalt::View<const float> cells, threshold;
  int side;
  float growth;
  smalt::StridedView<smalt::u8, 2> stretch_counts;
  smalt::View<int> counts;

  void operator()(smalt::Group& group) const {
    const int stretches = stretch_counts.size(1);
    for (const int item : group.items(tally[0] * stretches)) {
      const int ray = item / stretches;
      const int stretch = item % stretches;
      int count = 0;
      march(rays.as<const Ray>()[ray], stretch, growth, cells, side, threshold[0],
            [&](Vector, float) { ++count; });
      stretch_counts(ray, stretch) = count;
      if (count > 0) group.atomic_add(counts, ray, count);
    }
  }
};

// Gives each ray its place in a buffer of `room` rows, as one group. The rays that do not fit are
// the last ones, whatever their length, so dropping them biases nothing.
struct Allot {
  smalt::View<const int> counts;
  smalt::View<const int> tally;
  int room;
  smalt::View<int> starts;
  smalt::Output<int> fitted;  // The next tally: rays, then rows.

  void operator()(smalt::Group& group) const {
    const int rays = tally[0];
    const int share = smalt::ceil_div(rays, group.size());
    const int first = smalt::min(group.rank() * share, rays);
    const int last = smalt::min(first + share, rays);
    int own = 0;
    for (int ray = first; ray < last; ++ray) own += counts[ray];
    int row = group.exclusive_sum(own);
    int fitted_rays = 0;
    int fitted_rows = 0;
    for (int ray = first; ray < last; ++ray) {
      starts[ray] = row;
      row += counts[ray];
      if (row > room) break;
      fitted_rays = ray + 1;
      fitted_rows = row;
    }
    fitted_rays = group.max(fitted_rays);
    fitted_rows = group.max(fitted_rows);
    if (group.rank() != 0) return;
    fitted[0] = fitted_rays;
    fitted[1] = fitted_rows;
  }
};

struct PlaceCandidates {
  smalt::View<const float> rays;
  smalt::View<const int> tally;
  smalt::View<const float> cells, threshold;
  int side;
  float growth;
  smalt::StridedView<const smalt::u8, 2> stretch_counts;
  smalt::View<const int> starts;
  smalt::View<float> points, reaches;
  smalt::View<int> owners;

  void operator()(smalt::Group& group) const {
    const int stretches = stretch_counts.size(1);
    for (const int item : group.items(tally[0] * stretches)) {
      const int ray = item / stretches;
      const int stretch = item % stretches;
      if (stretch_counts(ray, stretch) == 0) continue;
      int row = starts[ray];
      for (int earlier = 0; earlier < stretch; ++earlier) row += stretch_counts(ray, earlier);
      march(rays.as<const Ray>()[ray], stretch, growth, cells, side, threshold[0],
            [&](Vector point, float reach) {
              points.as<Vector>()[row] = point;
              reaches[row] = reach;
              owners[row++] = ray;
            });
    }
  }
};

// Ends each ray where less than a thousandth of its light is left.
struct CountSamples {
  smalt::View<const int> tally, starts, candidate_counts;
  smalt::StridedView<const float, 2> features;
  smalt::View<const float> reaches;
  float growth;
  smalt::View<int> counts;

  void operator()(smalt::Group& group) const {
    constexpr float kOpaque = 7;  // An optical depth.
    for (const auto ray : group.items(tally[0])) {
      const int start = starts[ray];
      const int candidates = candidate_counts[ray];
      int count = 0;
      for (float depth = 0; count < candidates && depth < kOpaque; ++count) {
        depth += density_of(features(start + count, 0)) * growth * reaches[start + count];
      }
      counts[ray] = count;
    }
  }
};

// Packs the samples. A row of `features` gets the geometry's outputs, then the ray's direction.
struct Compact {
  smalt::View<const float> rays;
  smalt::StridedView<const int, 2> tallies;
  smalt::View<const int> owners, candidate_starts;
  smalt::View<const float> candidate_points, candidate_reaches;
  smalt::StridedView<const float, 2> candidate_features;
  smalt::View<const int> starts, counts;
  smalt::View<float> points, reaches;
  smalt::StridedView<float, 2> features;

  void operator()(smalt::Group& group) const {
    const int width = candidate_features.size(1);
    for (const auto from : group.items(tallies(1, 1))) {
      const int ray = owners[from];
      const auto along = from - candidate_starts[ray];
      if (ray >= tallies(2, 0) || along >= counts[ray]) continue;
      const auto to = starts[ray] + along;
      points.as<Vector>()[to] = candidate_points.as<const Vector>()[from];
      reaches[to] = candidate_reaches[from];
      for (int i = 0; i < width; ++i) features(to, i) = candidate_features(from, i);
      const Ray owner = rays.as<const Ray>()[ray];
      features(to, width) = 0.5F + 0.5F * owner.direction.x;
      features(to, width + 1) = 0.5F + 0.5F * owner.direction.y;
      features(to, width + 2) = 0.5F + 0.5F * owner.direction.z;
    }
  }
};
