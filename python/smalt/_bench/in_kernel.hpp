// The kernels of the benchmarks of networks in kernels.
#include <smalt/kernel.hpp>

template <int Inputs, int Outputs>
struct Evaluate {
  smalt::Network<Inputs, Outputs> network;
  smalt::StridedView<const float, 2> x;
  smalt::Output<float, 2> y;

  void operator()(smalt::Group& group) const {
    for (const auto row : group.padded_items(x.size(0))) {
      const bool exists = row < x.size(0);
      const auto point = smalt::load_row<Inputs>(group, x, row, exists);
      smalt::store_row(group, y, row, network(group, point, exists), exists);
    }
  }
};

// Rays run along the third axis of the unit cube, towards a ball that the network roughens. This
// takes one step, and tells whether the ray goes on.
SMALT_INLINE bool advance(smalt::Floats<3>& at, float learned) {
  float square = 0;
  for (int d = 0; d < 3; ++d) square += (at[d] - 0.5F) * (at[d] - 0.5F);
  const float distance = smalt::sqrt(square) - 0.35F + 0.05F * learned;
  if (distance < 1e-3F || at[2] >= 1) return false;
  at[2] = smalt::min(at[2] + 0.8F * distance, 1.F);
  return true;
}

struct TraceRays {
  smalt::Network<3, 1> network;
  smalt::StridedView<float, 2> rays;
  int steps;

  void operator()(smalt::Group& group) const {
    for (const auto ray : group.padded_items(rays.size(0))) {
      const bool exists = ray < rays.size(0);
      smalt::Floats<3> at{};
      for (int d = 0; d < 3 && exists; ++d) at[d] = rays(ray, d);
      bool active = exists;
      for (int step = 0; step < steps && group.team_any(active); ++step) {
        const float learned = network(group, at, active)[0];
        active = active && advance(at, learned);
      }
      if (exists) rays(ray, 2) = at[2];
    }
  }
};

struct StepRays {
  smalt::View<const float> learned;
  smalt::StridedView<float, 2> rays;

  void operator()(smalt::Group& group) const {
    for (const auto ray : group.items(rays.size(0))) {
      smalt::Floats<3> at{rays(ray, 0), rays(ray, 1), rays(ray, 2)};
      if (advance(at, learned[ray])) rays(ray, 2) = at[2];
    }
  }
};
