#include <smalt/kernel.hpp>

struct VIncr {
  smalt::View<float> x;

  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(x.size())) x[i] += 1;
  }
};
