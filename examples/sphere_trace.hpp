// Walks each ray to the surface of a learned distance field, all within one kernel.
#include <smalt/kernel.hpp>

struct SphereTrace {
  smalt::Network<3, 1> correction;  // Added to the distance from a sphere.
  float radius;
  smalt::View<const float> direction;
  smalt::StridedView<float, 2> points;  // Where each ray starts, and then where it has stopped.

  void operator()(smalt::Group& group) const {
    for (const auto ray : group.padded_items(points.size(0))) {
      const bool exists = ray < points.size(0);
      smalt::Floats<3> x{};
      for (int d = 0; d < 3 && exists; ++d) x[d] = points(ray, d);
      bool active = exists;
      for (int step = 0; step < 64 && group.team_any(active); ++step) {
        const float learned = correction(group, x, active)[0];
        if (!active) continue;
        const float distance =
            smalt::hypot(smalt::hypot(x[0] - 0.5F, x[1] - 0.5F), x[2] - 0.5F) - radius + learned;
        active = smalt::abs(distance) > 2e-4F;
        for (int d = 0; d < 3; ++d) {
          x[d] += 0.8F * smalt::min(distance, 0.1F) * direction[d];
          active &= (x[d] - 0.5F) * direction[d] < 0.5F * smalt::abs(direction[d]);
          x[d] = smalt::clamp(x[d], 0.F, 1.F);
        }
      }
      for (int d = 0; d < 3 && exists; ++d) points(ray, d) = x[d];
    }
  }
};
