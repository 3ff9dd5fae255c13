// Plans NormalizeRows and DifferentiateRows.
#pragma once

#include "backends/cpu/tensor/normalize_rows.hpp"
#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

using RowNormalizations = KernelList<NormalizeRows<float>, NormalizeRows<double>,
                                     DifferentiateRows<float>, DifferentiateRows<double>>;

// Sees a normalisation's input as rows.
class RowPlan {
 public:
  using Tensor = tensor::Tensor;
  using Input = tensor::Input;

  RowPlan(const Queue& queue, const Tensor& x, const Tensor& scale,
          std::initializer_list<Input> parameters)
      : queue_(queue), type_(tensor::compute_type(x.dtype)), parameter_sizes_(x.sizes) {
    constexpr i64 kShortestRow = 16;
    constexpr i64 kFewestPlaces = 64;  // For fewer, each place gets a copy of its parameters.
    const int rank = x.rank();
    if (scale.rank() != rank || rank >= tensor::kMaxRank || !fits(x)) return;
    int kept = rank;
    while (kept > 0 && scale.sizes[kept - 1] == 1) --kept;
    // The parameters vary only along dimensions `first` up to `last`.
    int first = kept;
    int last = kept;
    for (const Input& parameter : parameters) {
      const Tensor& values = parameter.tensor;
      if (parameter.source == tensor::Source::memory && !has_type(values)) return;
      for (int d = rank - values.rank(); d < rank; ++d) {
        if (values.sizes[d - rank + values.rank()] == 1) continue;
        first = std::min(first, d);
        last = std::max(last, d + 1);
      }
    }
    if (x.sizes.product(last) < kFewestPlaces) last = rank;
    for (int d = 0; d < rank; ++d) parameter_sizes_[d] = first <= d && d < last ? x.sizes[d] : 1;
    shape = {x.sizes.product(0, first), x.sizes.product(first, kept), x.sizes.product(kept, last),
             x.sizes.product(last)};
    has_rows = scale.count() == shape.samples * shape.groups && shape.length() >= kShortestRow;
  }

  bool has_type(const Tensor& tensor) const { return tensor::compute_type(tensor.dtype) == type_; }
  bool fits(const Tensor& tensor) const { return tensor.is_dense() && has_type(tensor); }
  bool is_ready(const Tensor& tensor) const { return tensor.is_dense() && tensor.dtype == type_; }

  // Reduce can split a few long rows among more threads.
  bool has_enough(i64 tasks) const {
    return tasks >= 16 || shape.samples * shape.groups * shape.length() <= tasks << 17;
  }

  // A constant, or else a dense tensor with an element for each channel of each group.
  Input parameter(const Input& given) const {
    if (given.source != tensor::Source::memory ||
        (is_ready(given.tensor) && given.tensor.count() == shape.groups * shape.channels)) {
      return given;
    }
    Tensor spread = Tensor::empty(queue_, type_, parameter_sizes_);
    copy(queue_, spread, given);
    return spread;
  }

  Tensor empty_parts(i64 count) const {
    tensor::Dims sizes = parameter_sizes_;
    sizes.insert(0, count);
    return Tensor::empty(queue_, type_, sizes);
  }

  // Calls `body` with a value of the computation's type, for a kernel of so many tasks.
  template <class Body>
  void launch(i64 tasks, const Body& body) const {
    const LaunchShape groups =
        tensor::shape_for_runs(queue_, tasks, shape.samples * shape.groups * shape.length());
    type_ == DType::float64 ? queue_.launch(body(double{}), groups)
                            : queue_.launch(body(float{}), groups);
  }

  bool has_rows = false;
  RowShape shape{};

 private:
  const Queue& queue_;
  DType type_;
  tensor::Dims parameter_sizes_;
};

template <class T>
RowParameter<T> row_parameter(const tensor::Input& input) {
  return {static_cast<T*>(input.tensor.data), static_cast<T>(input.real)};
}

inline bool launch_normalize_rows(const Queue& queue, const tensor::Normalization& task) {
  const auto is_stored = [](const tensor::Input& input) {
    return input.source == tensor::Source::memory;
  };
  const RowPlan plan(queue, task.x, task.scale, {task.weight, task.bias});
  const i64 rows = task.scale.count();
  if (!plan.has_rows || !plan.has_enough(rows) || !plan.fits(task.result) ||
      !plan.is_ready(task.scale) || (is_stored(task.mean) && !plan.is_ready(task.mean.tensor)) ||
      is_stored(task.running_mean) || is_stored(task.running_variance)) {
    return false;
  }
  const tensor::Input weights = plan.parameter(task.weight);
  const tensor::Input biases = plan.parameter(task.bias);
  plan.launch(rows, [&]<class T>(T) {
    return NormalizeRows<T>{{plan.shape, Dense<T>(task.x), Dense<T>(task.result),
                             static_cast<T*>(task.mean.tensor.data),
                             static_cast<T*>(task.scale.data), row_parameter<T>(weights)},
                            row_parameter<T>(biases),
                            static_cast<T>(task.epsilon)};
  });
  return true;
}

inline bool launch_differentiate_rows(const Queue& queue,
                                      const tensor::NormalizationGradients& task) {
  using tensor::Tensor;
  const auto stored = [](const std::optional<Tensor>& sums) {
    return sums ? tensor::Input(*sums) : 0;
  };
  const RowPlan plan(queue, task.x, task.scale,
                     {task.weight, stored(task.of_weight), stored(task.of_bias)});
  const RowShape& shape = plan.shape;
  // The parts must be few beside x, and like all else depend on the shape alone.
  const i64 share = shape.places > 1 ? 1 : std::clamp<i64>(shape.samples / 64, 16, 128);
  const i64 parts = ceil_div(shape.samples, share);
  if (!plan.has_rows || !task.own_moments || !plan.has_enough(parts * shape.groups) ||
      !plan.has_type(task.gradient) || (task.of_x && !plan.fits(*task.of_x)) ||
      !plan.is_ready(task.scale) ||
      (task.mean.source == tensor::Source::memory && !plan.is_ready(task.mean.tensor))) {
    return false;
  }
  const Tensor gradient = densely(queue, task.gradient, task.gradient.dtype);
  const tensor::Input weights = plan.parameter(task.weight);
  const Tensor of_weights = plan.empty_parts(parts);
  const Tensor of_biases = plan.empty_parts(parts);
  plan.launch(parts * shape.groups, [&]<class T>(T) {
    return DifferentiateRows<T>{{shape, Dense<T>(task.x), Dense<T>(task.of_x.value_or(Tensor{})),
                                 static_cast<T*>(task.mean.tensor.data),
                                 static_cast<T*>(task.scale.data), row_parameter<T>(weights)},
                                Dense<T>(gradient),
                                share,
                                static_cast<T*>(of_weights.data),
                                static_cast<T*>(of_biases.data)};
  });
  if (task.of_weight) reduce(queue, tensor::Fold::sum, *task.of_weight, of_weights);
  if (task.of_bias) reduce(queue, tensor::Fold::sum, *task.of_bias, of_biases);
  return true;
}

}  // namespace smalt::cpu
