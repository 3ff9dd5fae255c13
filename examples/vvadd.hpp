#include <smalt/kernel.hpp>

template <class T>
struct VVAdd {
  smalt::View<const T> a, b;
  smalt::View<T> sum;

  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(sum.size())) sum[i] = T(a[i] + b[i]);
  }
};
