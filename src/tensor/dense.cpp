// Launches the kernels that work on dense tensors: scans, sorts and pooling.
#include "kernels/tensor/order.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

template <class T>
void scan_in_place(const Queue& queue, Scan<T> kernel) {
  const i64 chunks = ceil_div(kernel.length, Scan<T>::kChunk);
  const i64 items = kernel.values.size() / kernel.length * chunks;
  const Buffer<T> totals(queue, chunks > 1 ? items : 0);
  kernel.totals = totals.view();
  if (chunks > 1) {
    Scan<T> first = kernel;
    first.totals_only = true;
    launch_items(queue, first, items, 4 * Scan<T>::kChunk);
    scan_in_place<T>(queue,
                     {totals.view(), {}, chunks, kernel.inner, kernel.fold, kernel.logarithms});
  }
  launch_items(queue, kernel, items, 4 * kernel.values.size() / items);
}

}  // namespace

void scan(const Queue& queue, Fold fold, const Tensor& result, const Tensor& x, int dim,
          bool logarithms) {
  if (result.count() == 0) return;
  // Large logarithms in float32 would lose the small differences that their gradients need.
  const bool widens = logarithms && queue.device().info().has_float64;
  const Staged values(queue, result, widens ? DType::float64 : compute_type(result.dtype));
  copy(queue, *values, x);
  with_compute_type(values->dtype, [&]<class T>(T) {
    scan_in_place<T>(queue, {values->view<T>(),
                             {},
                             result.sizes[dim],
                             result.sizes.product(dim + 1),
                             fold,
                             logarithms});
  });
  values.finish();
}

void sort(const Queue& queue, const Tensor& values, const Tensor& origins, const Tensor& x, int dim,
          bool descending) {
  constexpr i64 kLongestChunk = 32;
  if (values.count() == 0) return;
  const int last = x.rank() - 1;
  const i64 length = x.sizes[dim];
  Tensor keys = densely(queue, x.transposed(dim, last), compute_type(x.dtype));
  Tensor places = Tensor::dense(nullptr, DType::int64, {0});
  for (i64 width = 1; width == 1 || width < length; width *= 2) {
    const Tensor merged = Tensor::empty(queue, keys.dtype, keys.sizes);
    const Tensor merged_places = Tensor::empty(queue, DType::int64, keys.sizes);
    const i64 chunk = std::min(2 * width, kLongestChunk);
    with_compute_type(keys.dtype, [&]<class T>(T) {
      launch_items(queue,
                   Merge<T>{keys.view<T>(), places.view<i64>(), merged.view<T>(),
                            merged_places.view<i64>(), length, width, chunk, descending},
                   keys.count() / length * ceil_div(length, chunk), 16 * chunk);
    });
    keys = merged;
    places = merged_places;
  }
  copy(queue, values, keys.transposed(dim, last).narrowed(dim, 0, values.sizes[dim]));
  copy(queue, origins, places.transposed(dim, last).narrowed(dim, 0, values.sizes[dim]));
}

void pool(const Queue& queue, Pooling pooling, const Windows& windows, const Tensor& input,
          const Tensor& output, const Tensor& places, Divisor divisor) {
  const bool backward = pooling == Pooling::average_gradient;
  const Tensor& result = backward ? input : output;
  if (result.count() == 0) return;
  const i64 planes = input.count() / std::max<i64>(windows.input_size(), 1);
  if (planes == 0 || output.count() != planes * windows.output_size()) {
    throw std::invalid_argument(concat("cannot pool shape ", input.sizes, " to ", output.sizes));
  }
  const DType type = compute_type(input.dtype);
  require_type(queue, type);
  const Tensor given = densely(queue, backward ? output : input, type);
  const Staged values(queue, result, type);
  const Staged found(
      queue, pooling == Pooling::maximum ? places : Tensor::dense(nullptr, DType::int64, {0}),
      DType::int64);
  const i64 items = is_serial(queue) ? planes : result.count();
  with_compute_type(type, [&]<class T>(T) {
    launch_items(
        queue,
        Pool<T>{(backward ? *values : given).view<T>(), (backward ? given : *values).view<T>(),
                found->view<i64>(), windows, pooling, divisor},
        items, 16 * input.count() / items);
  });
  values.finish();
  found.finish();
}

}  // namespace smalt::tensor
