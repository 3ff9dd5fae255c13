// A lexicographic sort that compares two rows only as far as their first difference. A sort for
// each column would read them all.
#pragma once

#include <numeric>

#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

// For one group. NaNs come last, as in any sort.
template <class T>
struct SortRows {
  View<const T> elements;
  View<i64> origins;

  void operator()(Group& /*group*/) const {
    const i64 columns = elements.size() / origins.size();
    i64* const order = origins.data();
    std::iota(order, order + origins.size(), 0);
    std::sort(order, order + origins.size(), [&](i64 one, i64 other) {
      for (i64 column = 0; column < columns; ++column) {
        const T a = elements[one * columns + column];
        const T b = elements[other * columns + column];
        if (tensor::Same::at<T>(a, b) == 0) return a < b || tensor::is_nan(b);
      }
      return one < other;
    });
  }
};

using RowSorts = KernelList<SortRows<float>, SortRows<double>, SortRows<i64>>;

inline bool launch_sort_rows(const Queue& queue, const tensor::Tensor& origins,
                             const tensor::Tensor& rows) {
  constexpr i64 kWorthComparing = 8;
  if (rows.sizes[1] < kWorthComparing || rows.dtype == DType::uint64) return false;
  const tensor::Tensor dense = densely(queue, rows, tensor::compute_type(rows.dtype));
  tensor::with_compute_type(dense.dtype, [&]<class T>(T) {
    queue.launch(SortRows<T>{dense.view<T>(), origins.view<i64>()}, {1});
  });
  return true;
}

}  // namespace smalt::cpu
