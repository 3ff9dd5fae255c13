// Operators that are a few reductions and a function: softmax, normalisation and extremes.
#include <limits>

#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

// One value for each line along `dim`.
Tensor per_line(const Queue& queue, const Tensor& x, int dim) {
  Dims sizes = x.sizes;
  sizes[dim] = 1;
  return Tensor::empty(queue, compute_type(x.dtype), sizes);
}

i64 reduced_count(const Tensor& x, const Tensor& result) {
  return x.count() / std::max<i64>(result.count(), 1);
}

}  // namespace

void find_extreme(const Queue& queue, Fold fold, const Tensor& values, const Tensor& positions,
                  const Tensor& x) {
  reduce(queue, fold, values, x);
  const Tensor is_extreme = Tensor::empty(queue, DType::boolean, x.sizes);
  map<Same>(queue, is_extreme, x, values);
  Dims reduced = x.sizes;
  for (int d = 0; d < x.rank(); ++d) reduced[d] = values.sizes[d] == 1 ? x.sizes[d] : 1;
  const Tensor order = Tensor::dense(nullptr, DType::int64, reduced);
  reduce<Where>(queue, Fold::minimum, positions, is_extreme,
                Input::positions(order.sizes, order.strides), order.count());
}

void softmax(const Queue& queue, SoftmaxKind kind, const Tensor& result, const Tensor& x, int dim) {
  const Tensor largest = per_line(queue, x, dim);
  const Tensor total = per_line(queue, x, dim);
  if (kind == SoftmaxKind::masked) {
    const double lowest = x.dtype == DType::float64 ? std::numeric_limits<double>::lowest()
                                                    : std::numeric_limits<float>::lowest();
    reduce<Maximum>(queue, Fold::maximum, largest, x, lowest);
  } else {
    reduce(queue, Fold::maximum, largest, x);
  }
  reduce<ExpDifference>(queue, Fold::sum, total, x, largest);
  if (kind != SoftmaxKind::logarithmic) return map<Softmax>(queue, result, x, largest, total);
  map<Log>(queue, total, total);
  map<LogSoftmax>(queue, result, x, largest, total);
}

void softmax_gradient(const Queue& queue, SoftmaxKind kind, const Tensor& result,
                      const Tensor& gradient, const Tensor& y, int dim) {
  const Tensor sum = per_line(queue, y, dim);
  if (kind == SoftmaxKind::logarithmic) {
    reduce(queue, Fold::sum, sum, gradient);
    map<LogSoftmaxGradient>(queue, result, gradient, y, sum);
  } else {
    reduce<Multiply>(queue, Fold::sum, sum, gradient, y);
    map<SoftmaxGradient>(queue, result, gradient, y, sum);
  }
}

void moments(const Queue& queue, const Tensor& mean, const Tensor& variance, const Tensor& x) {
  const i64 count = reduced_count(x, mean);
  reduce(queue, Fold::sum, kFunction<Copy>, mean, std::array{Input(x)}, count);
  reduce(queue, Fold::sum, kFunction<SquaredDifference>, variance,
         std::array{Input(x), Input(mean)}, count);
}

void differentiate(const Queue& queue, const NormalizationGradients& task) {
  const auto& [x, mean, scale, weight, gradient, own_moments, of_x, of_weight, of_bias] = task;
  require_shape(gradient.sizes, x.sizes, "the gradient");
  const auto parameter_sums = [&](const std::optional<Tensor>& weights,
                                  const std::optional<Tensor>& biases) {
    if (weights)
      reduce<NormalizedProduct>(queue, Fold::sum, *weights, task.x, task.mean, task.scale, 1,
                                task.gradient);
    if (biases) reduce(queue, Fold::sum, *biases, task.gradient);
  };
  if (!of_x || !own_moments) {
    parameter_sums(of_weight, of_bias);
    if (of_x) map<Product3>(queue, *of_x, gradient, weight, scale);
    return;
  }
  const Tensor shift = Tensor::empty(queue, compute_type(x.dtype), mean.sizes);
  const Tensor tilt = Tensor::empty(queue, shift.dtype, mean.sizes);
  const i64 count = reduced_count(x, mean);
  // As in batch normalisation, the parameters' gradients may be the sums that x's needs.
  const bool shared = weight.source == Source::memory && weight.tensor.sizes == mean.sizes;
  const Input inner = shared ? Input(1) : weight;
  reduce(queue, Fold::sum, kFunction<Multiply>, shift, std::array{Input(gradient), inner}, count);
  reduce(queue, Fold::sum, kFunction<NormalizedProduct>, tilt,
         std::array{Input(x), Input(mean), Input(scale), inner, Input(gradient)}, count);
  if (!shared) {
    parameter_sums(of_weight, of_bias);
    return map<NormalizeGradient>(queue, *of_x, x, mean, scale, weight, gradient, shift, tilt);
  }
  std::vector<Tensor> sums;
  std::vector<Input> factors;
  for (const auto& [sum, average] : {std::pair(&of_weight, &tilt), {&of_bias, &shift}}) {
    if (!sum->has_value()) continue;
    sums.push_back(**sum);
    factors.insert(factors.end(), {*average, count});
  }
  map_each(queue, kFunction<Multiply>, sums, factors);
  map<BatchGradient>(queue, *of_x, x, mean, scale, weight, gradient, shift, tilt);
}

}  // namespace smalt::tensor
