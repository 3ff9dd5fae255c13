// The kernel of the emulator benchmark.
#include <smalt/kernel.hpp>

struct Add {
  smalt::View<const float> a, b;
  smalt::View<float> sum;
  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(sum.size())) sum[i] = a[i] + b[i];
  }
};
