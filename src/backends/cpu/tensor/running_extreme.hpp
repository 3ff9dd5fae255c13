// cummax and cummin in one pass, where parallel scans take four.
#pragma once

#include "kernels/tensor/lanes.hpp"
#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

// An item is a block of adjacent lines.
template <class T>
struct RunningExtreme {
  static constexpr i64 kBlock = 256;

  View<const T> x;  // [outer, length, inner]
  View<T> values;
  View<i64> places;
  i64 length;
  i64 inner;
  bool is_maximum;

  i64 items() const { return x.size() / (length * inner) * ceil_div(inner, kBlock); }

  void operator()(Group& group) const {
    for (i64 outer : group.items(items())) {
      const i64 column = tensor::take_digit(outer, ceil_div(inner, kBlock)) * kBlock;
      const i64 first = outer * length * inner + column;
      if (inner == 1) {
        along(first);
      } else {
        across(first, min(inner - column, kBlock));
      }
    }
  }

 private:
  // The later of equals wins, and so does NaN.
  SMALT_INLINE bool replaces(T value, T best) const {
    const bool is_beyond = is_maximum ? value >= best : value <= best;
    if constexpr (std::is_floating_point_v<T>) return is_beyond | is_nan(value);
    return is_beyond;
  }

  SMALT_INLINE void along(i64 first) const {
    T best = x[first];
    i64 place = 0;
    for (i64 i = 0; i < length; ++i) {
      if (replaces(x[first + i], best)) {
        best = x[first + i];
        place = i;
      }
      values[first + i] = best;
      places[first + i] = place;
    }
  }

  SMALT_INLINE void across(i64 first, i64 count) const {
    T best[kBlock];
    i64 place[kBlock];
    std::copy_n(&x[first], count, best);
    std::fill_n(place, count, 0);
    for (i64 i = 0; i < length; ++i, first += inner) {
      for (i64 j = 0; j < count; ++j) {
        const T value = x[first + j];
        const bool is_new = replaces(value, best[j]);
        values[first + j] = best[j] = is_new ? value : best[j];
        places[first + j] = place[j] = is_new ? i : place[j];
      }
    }
  }
};

using RunningExtremes =
    KernelList<RunningExtreme<float>, RunningExtreme<double>, RunningExtreme<i64>>;

inline void launch_running_extreme(const Queue& queue, tensor::Fold fold,
                                   const tensor::Tensor& values, const tensor::Tensor& places,
                                   const tensor::Tensor& x, int dim) {
  tensor::with_compute_type(x.dtype, [&]<class T>(T) {
    const RunningExtreme<T> kernel{
        x.view<T>(),  values.view<T>(),         places.view<i64>(),
        x.sizes[dim], x.sizes.product(dim + 1), fold == tensor::Fold::maximum};
    tensor::launch_items(queue, kernel, kernel.items(), 4 * x.count() / kernel.items());
  });
}

}  // namespace smalt::cpu
