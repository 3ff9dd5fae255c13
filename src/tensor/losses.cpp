#include "tensor/losses.hpp"

#include "kernels/tensor/ctc.hpp"
#include "kernels/tensor/unscale.hpp"
#include "tensor/elements.hpp"
#include "tensor/fault.hpp"

namespace smalt::tensor {

void nll_loss(const Queue& queue, const NllTask& task) {
  const DType dtype = task.scores.dtype;
  require_type(queue, dtype);
  const Staged result(queue, task.backward ? task.scores : task.losses, dtype);
  const Tensor given = densely(queue, task.backward ? task.losses : task.scores, dtype);
  const Tensor targets = densely(queue, task.targets, DType::int64);
  const Tensor weights =
      task.weights ? densely(queue, *task.weights, dtype) : Tensor::dense(nullptr, dtype, {0});
  if (task.backward) copy(queue, *result, 0);
  const Watch watch(queue);
  with_floating_type(dtype, [&]<class T>(T) {
    using Pass = typename NllLoss<T>::Pass;
    constexpr i64 kWorthOneGroup = 8192;
    LaunchShape shape = shape_for_items(queue.device().info(), ceil_div(targets.count(), 2), 32);
    if (targets.count() <= (task.backward ? 0 : kWorthOneGroup)) {
      shape = {1, static_cast<int>(std::clamp<i64>(targets.count(), 1, 1024))};
    }
    const Buffer<T> sums(queue, shape.groups > 1 ? 2 * shape.groups : 0);
    NllLoss<T> kernel{elements_of<T>(task.backward ? *result : given),
                      targets.view<i64>(),
                      elements_of<T>(weights),
                      elements_of<T>(task.backward ? given : *result),
                      elements_of<T>(task.total),
                      sums.view(),
                      task.scores.sizes[1],
                      task.scores.sizes.product(2),
                      task.ignored,
                      task.reduction,
                      task.backward ? Pass::backward : Pass::forward,
                      watch.alarm({"Target {value} is out of bounds.", task.caller, true})};
    queue.launch(kernel, shape);
    kernel.pass = Pass::finishing;
    if (shape.groups > 1 && !task.backward) queue.launch(kernel, {1});
  });
  watch.finish();
  result.finish();
}

void sum_ctc_paths(const Queue& queue, const CtcTask& task) {
  const Dims& sizes = task.paths.sizes;
  require_type(queue, task.paths.dtype);
  with_floating_type(task.paths.dtype, [&]<class T>(T) {
    queue.launch(CtcPaths<T>{task.paths.view<T>(), task.labels.view<i64>(),
                             task.sample_steps.view<i64>(), task.sample_labels.view<i64>(),
                             task.losses.view<T>(), sizes[1], sizes[2], task.backward},
                 {sizes[0], static_cast<int>(std::min<i64>(sizes[2], 1024))});
  });
}

void unscale(const Queue& queue, std::span<const Tensor> gradients, const Tensor& factor,
             const Tensor& overflowed) {
  for (const DType type : {DType::float32, DType::float64}) {
    with_floating_type(type, [&]<class T>(T) {
      Unscale<T> kernel{factor.view<float>(), overflowed.view<i32>()};
      i64 tasks = 0;
      const auto flush = [&] {
        const i64 members = is_serial(queue) ? 1 : LaunchShape{}.group_size;
        if (tasks > 0) launch_items(queue, kernel, tasks * members, Unscale<T>::kPerTask / members);
        tasks = kernel.count = 0;
      };
      for (const Tensor& gradient : gradients) {
        if (compute_type(gradient.dtype) != type) continue;
        const Staged values(queue, gradient, reachable_type(queue, gradient.dtype));
        const bool is_staged = values->data != gradient.data;
        if (is_staged) copy(queue, *values, gradient);
        tasks += ceil_div(gradient.count(), Unscale<T>::kPerTask);
        kernel.parts[kernel.count++] = {elements_of<T>(*values), tasks};
        if (is_staged || kernel.count == Unscale<T>::kMostParts) flush();
        values.finish();
      }
      flush();
    });
  }
}

}  // namespace smalt::tensor
