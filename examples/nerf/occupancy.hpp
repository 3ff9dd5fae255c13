// The occupancy grid, which lets rays skip empty space. It is a cascade of cubes about the origin,
// of sides 1, 2, 4 and so on. Each cell holds the highest density lately found in it.
#pragma once

#include "rays.hpp"

// The index of the finest cell that holds a point.
inline int cell_at(Vector point, int side, int cascades) {
  const float reach =
      smalt::max(smalt::abs(point.x), smalt::max(smalt::abs(point.y), smalt::abs(point.z)));
  int cascade = 0;
  float scale = 1;
  for (; cascade + 1 < cascades && reach * scale > 0.5F; ++cascade) scale *= 0.5F;
  const auto along = [&](float x) {
    return smalt::clamp(static_cast<int>((x * scale + 0.5F) * side), 0, side - 1);
  };
  return ((cascade * side + along(point.z)) * side + along(point.y)) * side + along(point.x);
}

// The point that lies at the fractions `within` of a cell's edges.
inline Vector point_in(int cell, int side, Vector within) {
  const Vector corner{float(cell % side), float(cell / side % side),
                      float(cell / side / side % side)};
  const float cube = 1 << (cell / side / side / side);
  return ((corner + within) * (1.F / side) - Vector{0.5F, 0.5F, 0.5F}) * cube;
}

// The geometry model's first output is the density's logarithm.
inline float density_of(float output) { return smalt::exp(smalt::min(output, 15.F)); }

// Cells start as occupied, except that those which no camera sees are empty for good: nothing would
// ever correct what the field puts there.
struct ResetCells {
  smalt::View<const float> cameras;
  int side;
  float density;
  smalt::Output<float> cells;

  void operator()(smalt::Group& group) const {
    const auto all = cameras.as<const Camera>();
    for (const int cell : group.items(cells.size())) {
      const Vector centre = point_in(cell, side, {0.5F, 0.5F, 0.5F});
      const float edge = 2 * (centre.x - point_in(cell, side, {}).x);
      bool seen = false;
      for (int view = 0; view < all.size() && !seen; ++view) seen = sees(all[view], centre, edge);
      cells[cell] = seen ? density : -1;
    }
  }

 private:
  // The frame is widened, to allow for the lens's distortion.
  static bool sees(Camera camera, Vector centre, float radius) {
    const Vector offset = centre - camera.position;
    const float depth = offset.dot(camera.forward) + radius;
    const auto fits = [&](Vector axis, float size, float middle, float focal) {
      const float slope = 1.15F * smalt::max(middle, size - middle) / focal;
      return smalt::abs(offset.dot(axis)) - radius < slope * depth;
    };
    return depth > 0 && fits(camera.right, camera.width, camera.centre_x, camera.focal_x) &&
           fits(camera.down, camera.height, camera.centre_y, camera.focal_y);
  }
};

// Each step probes one cell in every `period`, at a random point.
struct ProbeCells {
  smalt::RandomSource source;
  smalt::View<const int> steps;
  int side;
  int period;
  smalt::Output<float> probes;

  void operator()(smalt::Group& group) const {
    const auto points = probes.as<Vector>();
    for (const auto i : group.items(points.size())) {
      auto random = source.generator(i);
      const Vector within{random.uniform(), random.uniform(), random.uniform()};
      points[i] = point_in(i * period + steps[0] % period, side, within);
    }
  }
};

struct UpdateCells {
  smalt::StridedView<const float, 2> features;  // At the probes.
  smalt::View<const int> steps;
  int period;
  float decay;
  smalt::View<float> cells;

  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(features.size(0))) {
      const auto cell = i * period + steps[0] % period;
      const float old = cells[cell];
      if (old >= 0) cells[cell] = smalt::max(old * decay, density_of(features(i, 0)));
    }
  }
};

// Ends a step, as one group. The next casts as many rays as would have filled this one's buffers.
// And the threshold is at most the mean density, so that a faint field is never all skipped.
struct Adapt {
  smalt::View<const float> cells;
  float highest_threshold;
  int most_rays, most_candidates, most_samples;
  smalt::StridedView<int, 2> tallies;  // See RadianceField.
  smalt::View<float> threshold;
  smalt::View<int> steps;

  void operator()(smalt::Group& group) const {
    constexpr int kPolled = 2048;
    float total = 0;
    for (const auto i : group.each(kPolled)) {
      total += smalt::max(float(cells[i * 2654435761LL % cells.size()]), 0.F);
    }
    total = group.sum(total);
    if (group.rank() != 0) return;
    threshold[0] = smalt::min(total / kPolled, highest_threshold);
    const auto rays_to_fill = [&](int stage, smalt::i64 room) {
      return room * int(tallies(stage, 0)) / smalt::max(int(tallies(stage, 1)), 1);
    };
    const auto rays = smalt::min(rays_to_fill(1, most_candidates), rays_to_fill(2, most_samples));
    tallies(0, 0) = static_cast<int>(smalt::clamp(rays, smalt::i64{1}, smalt::i64{most_rays}));
    steps[0] += 1;
  }
};
