// Losses, and their gradients.
#include "tensor/losses.hpp"

#include <ATen/native/TypeProperties.h>

#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

LossReduction reduction_of(const Call& call) {
  const i64 reduction = call.integer("reduction");
  TORCH_CHECK(reduction >= 0 && reduction <= 2, "reduction must be 0, 1 or 2, but is ", reduction);
  return static_cast<LossReduction>(reduction);
}

i64 divisor_of(const Call& call, i64 count) {
  return reduction_of(call) == LossReduction::mean ? count : 1;
}

// Gives the function's values, which have this shape, or their sum or mean.
void give_loss(Call& call, const Function& function, Inputs inputs, const Dims& sizes,
               ScalarType dtype) {
  if (reduction_of(call) == LossReduction::none) {
    return map(call.queue(), function,
               call.view(call.castable_result(sizes, dtype, &call.tensor())), inputs);
  }
  reduce(call.queue(), Fold::sum, function, call.view(call.castable_result({}, dtype)), inputs,
         divisor_of(call, sizes.product()));
}

// A loss of each element and its target, or the gradient of that.
class ElementLoss {
 public:
  explicit ElementLoss(Call& call)
      : call_(call),
        dtype_(at::native::result_type(at::TensorList{call.tensor(), call.tensor("target")})),
        x_(call.input()),
        target_(call.input("target")),
        sizes_(broadcast(x_.sizes, target_.sizes)) {
    TORCH_CHECK_NOT_IMPLEMENTED(c10::isFloatingType(dtype_), call.schema().name(),
                                " is not implemented for ", dtype_);
  }

  // The gradient's function takes that of the loss first, and last a factor for the mean.
  template <class Loss, class Gradient, class... Settings>
  void apply(double factor, const Settings&... settings) const {
    if (call_.has("grad_output")) {
      const at::Tensor* like = is_same<Loss, CrossEntropy> ? &call_.tensor() : nullptr;
      return map<Gradient>(
          call_.queue(),
          call_.view(call_.castable_result(sizes_, call_.tensor().scalar_type(), like)),
          call_.input("grad_output"), x_, target_, settings...,
          factor / static_cast<double>(divisor_of(call_, sizes_.product())));
    }
    const std::array<Input, sizeof...(settings) + 3> inputs{x_, target_, settings..., factor};
    give_loss(call_, kFunction<Loss>, Inputs(inputs).first(kArity<Loss>), sizes_, dtype_);
  }

 private:
  Call& call_;
  ScalarType dtype_;
  Tensor x_;
  Tensor target_;
  Dims sizes_;
};

void squared_error(Call& call) { ElementLoss(call).apply<SquaredDifference, ScaledDifference>(2); }

// Huber's is the smooth L1 loss times its width.
void smooth_error(Call& call) {
  const bool is_huber = call.has("delta");
  const double width = call.real(is_huber ? "delta" : "beta");
  TORCH_CHECK(is_huber ? width > 0 : width >= 0, call.schema().name(), " does not support ",
              is_huber ? "non-positive values for delta" : "negative values for beta");
  ElementLoss(call).apply<SmoothL1, SmoothL1Gradient>(is_huber ? width : 1, width);
}

void binary_cross_entropy(Call& call) {
  require_same_dtype(call, call.tensor(), call.tensor("target"));
  const ElementLoss loss(call);
  if (!call.has("grad_output")) {
    require_within(call, call.input(), call.input("target"), 0, 1,
                   "all elements of input and target should be between 0 and 1");
  }
  loss.apply<CrossEntropy, CrossEntropyGradient>(
      1, call.has("weight") ? Input(call.input("weight")) : Input(1));
}

std::optional<Tensor> class_weights(const Call& call, i64 classes) {
  if (!call.has("weight")) return std::nullopt;
  require_same_dtype(call, call.tensor(), call.tensor("weight"));
  TORCH_CHECK(call.tensor("weight").numel() == classes,
              "weight tensor should be defined either for all ", classes,
              " classes or no classes, but has shape ", call.tensor("weight").sizes());
  return as_vector(call, call.input("weight"));
}

void negative_log_likelihood(Call& call) {
  const at::Tensor& x = call.tensor();
  require_floating(call, x);
  const bool backward = call.has("grad_output");
  const auto batched = [&](const at::Tensor& scores) {
    return x.dim() == 1 ? call.view(scores).with_unit(0) : call.view(scores);
  };
  NllTask task{.scores = batched(x),
               .targets = call.input("target"),
               .ignored = call.integer("ignore_index"),
               .reduction = reduction_of(call),
               .backward = backward,
               .caller = call.schema().name().c_str()};
  TORCH_CHECK(task.targets.dtype == DType::int64 || task.targets.dtype == DType::uint8,
              "expected target dtype to be Long or Byte, but got ", task.targets.dtype);
  Dims samples = dims_of(x.sizes());
  if (x.dim() > 0) samples.erase(x.dim() > 1);
  TORCH_CHECK(
      x.dim() > 0 && (task.targets.sizes == samples || (x.dim() == 1 && task.targets.count() == 1)),
      "size mismatch: targets of ", task.targets.sizes, " do not suit an input of ", x.sizes());
  task.weights = class_weights(call, task.scores.sizes[1]);
  const Dims sizes = task.reduction == LossReduction::none ? samples : Dims{};
  if (backward) {
    require_same_dtype(call, x, call.tensor("total_weight"));
    task.losses = call.input("grad_output");
    task.total = call.input("total_weight");
    TORCH_CHECK(task.losses.count() == sizes.product() && task.total.count() == 1,
                "the gradient has shape ", task.losses.sizes, ", but the loss ", sizes);
    task.scores = batched(call.result(dims_of(x.sizes()), x.scalar_type()));
  } else {
    task.losses = call.view(call.result(sizes, x.scalar_type()));
    task.total = call.view(call.result({}, x.scalar_type()));
  }
  nll_loss(call.queue(), task);
  if (!backward && sizes.size() > 0) copy(call.queue(), task.total, 0);
}

// The scores of a margin loss, as [samples, classes].
Tensor margin_scores(const Call& call) {
  const at::Tensor& x = call.tensor();
  require_floating(call, x);
  TORCH_CHECK(
      x.dim() <= 2 && (x.dim() == 0 || x.size(-1) > 0),
      "Expected non-empty vector or matrix with optional 0-dim batch size, but got: ", x.sizes());
  TORCH_CHECK(call.tensor("target").dtype() == at::kLong, "expected scalar type Long but found ",
              call.tensor("target").scalar_type());
  return x.dim() == 2 ? call.view(x) : call.line(x).with_unit(0);
}

// Gives a margin loss from its sums over each sample, or its gradient from those of the sums.
void give_margin(Call& call, const Tensor& values, const Input& weights, const Dims& samples) {
  const at::Tensor& x = call.tensor();
  const i64 count = values.sizes[0];
  const auto classes = static_cast<double>(x.dim() == 0 ? 1 : x.size(-1));
  if (call.has("grad_output")) {
    const Tensor gradient = with_rank(as_vector(call, call.input("grad_output")), 2);
    const Tensor factors =
        mapped<ScaledQuotient>(call, values.dtype, gradient, weights,
                               classes * static_cast<double>(divisor_of(call, count)), 1);
    map<Multiply>(call.queue(), values, values, factors);
    return give_copy(call, values, dims_of(x.sizes()), x.scalar_type());
  }
  map<ScaledQuotient>(call.queue(), values, values, weights, classes, 1);
  give_loss(call, kFunction<Copy>, std::array{Input(values.viewed(samples))}, samples,
            x.scalar_type());
}

void multi_margin(Call& call) {
  const Queue& queue = call.queue();
  const Tensor x = margin_scores(call);
  const DType type = compute_type(x.dtype);
  const Tensor target = as_vector(call, call.input("target")).with_unit(1);
  TORCH_CHECK(call.tensor("target").dim() <= 1 && target.count() == x.sizes[0],
              "inconsistent target size, expected ", x.sizes[0], " but got ",
              call.tensor("target").sizes());
  const double p = call.real("p");
  TORCH_CHECK(p == 1 || p == 2, "only p == 1 and p == 2 supported, not ", p);
  const Indices indices = checked_indices(call, {{target, 1}});
  const Tensor own = gathered(call, x, indices);
  const std::optional<Tensor> all_weights = class_weights(call, x.sizes[1]);
  TORCH_CHECK(!all_weights || call.tensor("weight").dim() <= 1, "weight must be a vector");
  const Input weights =
      all_weights ? Input(gathered(call, all_weights->with_unit(0), indices)) : Input(1);
  const Tensor others = mapped<NotEqual>(call, DType::boolean, counting(x.sizes[1]), target);
  const Tensor sums = temporary(call, type, target.sizes);
  if (!call.has("grad_output")) {
    reduce<Hinge>(queue, Fold::sum, sums, x, own, call.real("margin"), p, others);
    return give_margin(call, sums, weights, dims_of(call.tensor("target").sizes()));
  }
  const Tensor slopes = mapped<Hinge>(call, type, x, own, call.real("margin"), p - 1, others);
  if (p == 2) map<Multiply>(queue, slopes, slopes, 2);
  reduce<Negate>(queue, Fold::sum, sums, slopes);
  scatter(queue, slopes, sums, indices, std::nullopt);
  give_margin(call, slopes, weights, {});
}

void multilabel_margin(Call& call) {
  const Queue& queue = call.queue();
  const Tensor x = margin_scores(call);
  const DType type = compute_type(x.dtype);
  const at::Tensor& target = call.tensor("target");
  TORCH_CHECK(call.tensor().dim() == 2 ? target.sizes() == sizes_of(x.sizes)
                                       : target.dim() <= 1 && target.numel() == x.count(),
              "inconsistent target size: ", target.sizes(),
              " for input of size: ", call.tensor().sizes());
  const Tensor given = reshaped(call, call.view(target), x.sizes);
  require_within(call, given, 0, -1, x.sizes[1] - 1,
                 "targets must be -1 or the numbers of classes");
  const Tensor listed = mapped<GreaterEqual>(call, DType::int64, given, 0);
  scan(queue, Fold::minimum, listed, listed, 1);  // A sample's classes end at the first -1.
  const Indices indices =
      unchecked_indices({{mapped<Where>(call, DType::int64, listed, given, -1), 1}});
  const Tensor others = filled(call, DType::boolean, x.sizes, true);
  scatter(queue, others, filled(call, DType::boolean, {}, false).expanded(x.sizes), indices,
          std::nullopt);
  const Tensor own =
      mapped<Where>(call, type, listed, gathered(call, x, indices), infinity<double>());
  // Over [samples, listed classes, all classes].
  const auto sum_hinges = [&](const Dims& sizes, int power) {
    Tensor sums = temporary(call, type, sizes);
    reduce<Hinge>(queue, Fold::sum, sums, x.with_unit(1), own.with_unit(2), 1, power,
                  others.with_unit(1));
    return sums.viewed({sizes[0], sizes.product(1)});
  };
  if (!call.has("grad_output")) {
    give_margin(call, sum_hinges({x.sizes[0], 1, 1}, 1), 1,
                call.tensor().dim() == 2 ? Dims{x.sizes[0]} : Dims{});
    return give_copy(call, mapped<LogicalNot>(call, DType::boolean, others),
                     dims_of(target.sizes()), call.tensor().scalar_type());
  }
  const Tensor slopes = sum_hinges({x.sizes[0], 1, x.sizes[1]}, 0);
  scatter(queue, slopes, mapped<Negate>(call, type, sum_hinges({x.sizes[0], x.sizes[1], 1}, 0)),
          indices, Fold::sum);
  give_margin(call, slopes, 1, {});
}

const Operators kLossOperators{
    {"mse_loss mse_loss_backward", squared_error},
    {"smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward", smooth_error},
    {"binary_cross_entropy binary_cross_entropy_backward", binary_cross_entropy},
    {"nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
     negative_log_likelihood},
    {"multi_margin_loss multi_margin_loss_backward", multi_margin},
    {"multilabel_margin_loss_forward multilabel_margin_loss_backward", multilabel_margin},
};

}  // namespace
}  // namespace smalt::shim
