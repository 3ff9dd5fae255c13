// Operators that summarise lines: softmax and normalisation.
#include "tensor/reduction.hpp"

namespace smalt::tensor {
namespace {

// The first input has the shape of the whole.
void launch_statistic(const Queue& queue, Statistic statistic, const Dims& per_line,
                      const Tensor& result, Inputs inputs, LineSettings<double> settings = {}) {
  const Dims& shape = inputs[0].tensor.sizes;
  require_shape(common_shape(result, inputs), shape, "an operand");
  const DType type = widest_type(queue, result, inputs, DType::float32);
  if (shape.product() == 0) return;
  settings.length = static_cast<double>(shape.product()) / static_cast<double>(per_line.product());
  launch_lines(queue, {statistic, Fold::sum, kFunction<Copy>, type, shape, per_line, settings},
               result, inputs);
}

Dims lines_along(Dims sizes, int dim) {
  sizes[dim] = 1;
  return sizes;
}

// For the statistics of empty lines.
void fill_each(const Queue& queue, std::initializer_list<Input> tensors, double value) {
  for (const Input& each : tensors) {
    if (each.source == Source::memory) copy(queue, each.tensor, value);
  }
}

// Whether a few lines interleave, as a batch's channels do if they come last.
bool has_few_adjacent_lines(const Tensor& x, const Dims& per_line) {
  constexpr i64 kFew = 64;
  for (int d = 0; d < per_line.size() && per_line.size() == x.rank(); ++d) {
    if (per_line[d] > 1 && per_line[d] <= kFew && x.strides[d] == 1) return true;
  }
  return false;
}

}  // namespace

void softmax(const Queue& queue, SoftmaxKind kind, const Tensor& result, const Tensor& x, int dim) {
  const Statistic statistic = kind == SoftmaxKind::plain    ? Statistic::softmax
                              : kind == SoftmaxKind::masked ? Statistic::masked_softmax
                                                            : Statistic::log_softmax;
  require_shape(result.sizes, x.sizes, "the result");
  launch_statistic(queue, statistic, lines_along(x.sizes, dim), result, std::array{Input(x)});
}

void softmax_gradient(const Queue& queue, SoftmaxKind kind, const Tensor& result,
                      const Tensor& gradient, const Tensor& y, int dim) {
  require_shape(gradient.sizes, y.sizes, "the gradient");
  require_shape(result.sizes, y.sizes, "the result");
  launch_statistic(queue,
                   kind == SoftmaxKind::logarithmic ? Statistic::log_softmax_gradient
                                                    : Statistic::softmax_gradient,
                   lines_along(y.sizes, dim), result, std::array{Input(gradient), Input(y)});
}

void moments(const Queue& queue, const Tensor& mean, const Tensor& variance, const Tensor& x) {
  if (x.count() == 0) return fill_each(queue, {mean, variance}, not_a_number<double>());
  launch_statistic(queue, Statistic::moments, mean.sizes, x,
                   std::array<Input, 7>{x, 1, 0, mean, variance, 0, 0});
}

void normalize(const Queue& queue, const Normalization& task) {
  if (task.x.count() == 0) return fill_each(queue, {task.mean, task.scale}, not_a_number<double>());
  TunedTensors* tuned = serial_kernels(queue, task.x.count());
  if (tuned != nullptr && tuned->normalize(queue, task)) return;
  const std::array<Input, 7> inputs{task.x,
                                    task.weight,
                                    task.bias,
                                    task.mean,
                                    task.scale,
                                    task.running_mean,
                                    task.running_variance};
  const LineSettings<double> settings{.epsilon = task.epsilon, .momentum = task.momentum};
  const bool centred = task.mean.source == Source::memory;
  if (tuned != nullptr && centred && has_few_adjacent_lines(task.x, task.scale.sizes)) {
    // On a CPU a Map takes many short rows in a run, and a Reduce across lines only one.
    launch_statistic(queue, Statistic::moments, task.scale.sizes, task.x, inputs, settings);
    map<InverseDeviation>(queue, task.scale, task.scale, task.epsilon);
    return map<Normalize>(queue, task.result, task.x, task.mean, task.scale, task.weight,
                          task.bias);
  }
  launch_statistic(queue, centred ? Statistic::normalize : Statistic::rms_normalize,
                   task.scale.sizes, task.result, inputs, settings);
}

void differentiate(const Queue& queue, const NormalizationGradients& task) {
  const auto& [x, mean, scale, weight, gradient, own_moments, of_x, of_weight, of_bias] = task;
  require_shape(gradient.sizes, x.sizes, "the gradient");
  const auto stored = [](const std::optional<Tensor>& sums) { return sums ? Input(*sums) : 0; };
  std::array<Input, 7> inputs{x, weight, gradient, mean, scale, stored(of_weight), stored(of_bias)};
  if (x.count() == 0) return fill_each(queue, {inputs[5], inputs[6]}, 0);
  TunedTensors* tuned = serial_kernels(queue, x.count());
  if (tuned != nullptr && tuned->differentiate(queue, task)) return;
  const std::optional<Tensor>& parameter = of_weight ? of_weight : of_bias;
  const bool whole = of_x && own_moments;
  const bool centred = mean.source == Source::memory;
  if (whole && centred && parameter && parameter->sizes == scale.sizes) {
    return launch_statistic(queue, Statistic::batch_gradient, scale.sizes, *of_x, inputs);
  }
  if (parameter) {
    launch_statistic(queue, Statistic::parameter_gradients, parameter->sizes, x, inputs);
  }
  inputs[5] = inputs[6] = 0;
  if (whole) {
    launch_statistic(queue, centred ? Statistic::layer_gradient : Statistic::rms_gradient,
                     scale.sizes, *of_x, inputs);
  } else if (of_x) {
    map<Product3>(queue, *of_x, gradient, weight, scale);
  }
}

}  // namespace smalt::tensor
