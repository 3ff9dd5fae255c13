// Search, for several values abreast. Each step of a bisection waits for a load, and a core can
// wait for many at once.
#pragma once

#include <bit>

#include "kernels/tensor/order.hpp"
#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

// There is at least one edge.
template <class T>
struct SearchAbreast {
  static constexpr int kAbreast = 16;

  tensor::Search<T> search;

  i64 bundles() const { return ceil_div(search.values.size(), kAbreast); }

  void operator()(Group& group) const {
    const auto [edges, values, counts, length, per_line, passes_equal] = search;
    const int steps = std::bit_width(static_cast<u64>(length));
    for (const i64 bundle : group.items(bundles())) {
      const i64 start = bundle * kAbreast;
      const i64 count = min(values.size() - start, i64{kAbreast});
      i64 lines[kAbreast];
      i64 firsts[kAbreast] = {};
      i64 sizes[kAbreast];
      for (i64 i = 0; i < count; ++i) {
        lines[i] = edges.size() == length ? 0 : tensor::quotient(start + i, per_line) * length;
        sizes[i] = length;
      }
      for (int step = 0; step < steps; ++step) {
        for (i64 i = 0; i < count; ++i) {
          const i64 half = sizes[i] >> 1;
          const T edge = edges[lines[i] + min(firsts[i] + half, length - 1)];
          const T value = values[start + i];
          const i64 passes = !(passes_equal ? edge > value : edge >= value) & (sizes[i] > 0);
          firsts[i] += (half + 1) & -passes;
          sizes[i] = (sizes[i] - passes) >> 1;
        }
      }
      std::copy_n(firsts, count, counts.data() + start);
    }
  }
};

using Searches = KernelList<SearchAbreast<float>, SearchAbreast<double>, SearchAbreast<i64>>;

inline bool launch_search(const Queue& queue, const tensor::Tensor& counts,
                          const tensor::Tensor& edges, const tensor::Tensor& values,
                          bool passes_equal) {
  if (edges.count() == 0) return false;
  const int last = edges.rank() - 1;
  tensor::with_compute_type(edges.dtype, [&]<class T>(T) {
    const SearchAbreast<T> kernel{{edges.view<T>(), values.view<T>(), counts.view<i64>(),
                                   edges.sizes[last], values.count() / edges.sizes.product(0, last),
                                   passes_equal}};
    tensor::launch_items(queue, kernel, kernel.bundles(), 32 * kernel.kAbreast);
  });
  return true;
}

}  // namespace smalt::cpu
