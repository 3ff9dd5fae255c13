#include "tensor/distances.hpp"

#include "kernels/tensor/distances.hpp"
#include "tensor/elements.hpp"

namespace smalt::tensor {

void measure_distances(const Queue& queue, const DistanceTask& task) {
  const DType type = compute_type(task.one.dtype);
  require_type(queue, type);
  const bool backward = task.of_one.has_value();
  const Staged result(queue, task.of_one.value_or(task.distances), type);
  if (result->count() == 0) return;
  const int last = task.one.rank() - 1;
  const Tensor& given = task.other ? *task.other : task.one;
  const Tensor one = densely(queue, task.one, type);
  const Tensor other = densely(queue, backward ? given : given.transposed(last - 1, last), type);
  const Tensor none = Tensor::dense(nullptr, type, {0});
  const Tensor distances = backward ? densely(queue, task.distances, type) : *result;
  const Tensor gradient = densely(queue, task.of_distances.value_or(none), type);
  with_floating_type(type, [&]<class T>(T) {
    const Distances<T> kernel{one.view<T>(),
                              other.view<T>(),
                              distances.view<T>(),
                              gradient.view<T>(),
                              (backward ? *result : none).view<T>(),
                              one.sizes.product(0, last - 1),
                              one.sizes[last - 1],
                              given.sizes[last - 1],
                              one.sizes[last],
                              static_cast<T>(task.p),
                              !task.other};
    const i64 runs = ceil_div(kernel.lanes_in_row(), is_serial(queue) ? kSerialRun : 1);
    launch_items(queue, kernel, kernel.batch * kernel.rows * runs,
                 kernel.others * kernel.columns / runs);
  });
  result.finish();
}

}  // namespace smalt::tensor
