#include <smalt/kernel.hpp>

// Slides a filter of Taps values along each row of x.
template <class T, int Taps>
struct Convolve {
  smalt::StridedView<const T, 2> x;
  smalt::View<const T> filter;
  smalt::Output<T, 2> y;

  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(y.size())) {
      const auto row = i / y.size(1);
      const auto column = i % y.size(1);
      T sum = 0;
      for (int tap = 0; tap < Taps; ++tap) sum += filter[tap] * x(row, column + tap);
      y(row, column) = sum;
    }
  }
};

template <class T, int Taps>
struct ConvolveBackward {
  smalt::StridedView<const T, 2> x, grad_y;
  smalt::View<const T> filter;
  smalt::StridedView<T, 2> grad_x;
  smalt::View<T> grad_filter;

  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(grad_y.size())) {
      const auto row = i / grad_y.size(1);
      const auto column = i % grad_y.size(1);
      for (int tap = 0; tap < Taps; ++tap) {
        group.atomic_add(grad_x.at(row, column + tap), 0, grad_y(row, column) * filter[tap]);
        group.atomic_add(grad_filter, tap, grad_y(row, column) * x(row, column + tap));
      }
    }
  }
};
