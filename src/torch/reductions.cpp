// Reductions, scans and softmax.
#include <set>

#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

// The dtype of a sum or a product.
ScalarType total_type(const Call& call) {
  if (call.has("dtype")) return call["dtype"].toScalarType();
  if (call.destination() != nullptr) return call.destination()->scalar_type();
  return call.tensor().is_floating_point() ? call.tensor().scalar_type() : at::kLong;
}

// Only a conversion that loses something needs a copy.
at::Tensor within(const at::Tensor& x, ScalarType dtype) {
  return widens(x.scalar_type(), dtype) ? x : x.to(dtype);
}

template <Fold How, bool Mean = false>
void total(Call& call) {
  const ScalarType dtype = total_type(call);
  TORCH_CHECK(!Mean || c10::isFloatingType(dtype), "mean() needs a floating point dtype, but got ",
              dtype);
  const at::Tensor x = within(call.tensor(), dtype);
  const Reduced reduced(call, x);
  reduce(call.queue(), How, kFunction<Copy>, reduced.result(dtype), std::array{Input(call.view(x))},
         Mean ? reduced.count() : 1);
}

template <Fold How>
void extreme(Call& call) {
  const Reduced reduced(call, call.tensor());
  reduced.require_elements();
  const Tensor values = reduced.result(call.tensor().scalar_type());
  if (call.schema().returns().size() == 1) return reduce(call.queue(), How, values, call.input());
  find_extreme(call.queue(), How, values, reduced.result(at::kLong), call.input());
}

template <Fold How>
void place_of_extreme(Call& call) {
  const Reduced reduced(call, call.tensor());
  reduced.require_elements();
  const Tensor positions = reduced.result(at::kLong);
  const Tensor x = call.input();
  find_extreme(call.queue(), How, Tensor::empty(call.queue(), x.dtype, positions.sizes), positions,
               x);
}

template <Fold How>
void any_or_all(Call& call) {
  const Reduced reduced(call, call.tensor(), false);
  const Tensor result = reduced.result(call.destination()->scalar_type());
  if (reduced.count() == 0) return copy(call.queue(), result, How == Fold::minimum);
  reduce<IsNonzero>(call.queue(), How, result, call.input());
}

template <Fold How, bool Logarithms = false>
void cumulative(Call& call) {
  const ScalarType dtype = total_type(call);
  TORCH_CHECK_NOT_IMPLEMENTED(!Logarithms || call.tensor().is_floating_point(),
                              "logcumsumexp is not implemented for ", call.tensor().dtype());
  const at::Tensor x = within(call.tensor(), dtype);
  const int dim = call.dim(x);
  scan(call.queue(), How, call.line(call.result(dims_of(x.sizes()), dtype)), call.line(x), dim,
       Logarithms);
}

void cumulative_extreme(Call& call) {
  running_extreme(call.queue(), name_has(call, "max") ? Fold::maximum : Fold::minimum,
                  call.line(call.tensor("values")), call.line(call.tensor("indices")),
                  call.line(call.tensor()), call.dim(call.tensor()));
}

void both_extremes(Call& call) {
  TORCH_CHECK_VALUE(!call.has("min") || call.tensor("min").numel() == 0 ||
                        call.tensor("min").const_data_ptr() != call.tensor("max").const_data_ptr(),
                    "aminmax's two out= tensors must not overlap");
  const Reduced reduced(call, call.tensor());
  reduced.require_elements();
  for (const Fold fold : {Fold::minimum, Fold::maximum}) {
    reduce(call.queue(), fold, reduced.result(call.tensor().scalar_type()), call.input());
  }
}

void sum_of_numbers(Call& call) {
  const ScalarType dtype = total_type(call);
  if (!call.tensor().is_floating_point()) return total<Fold::sum>(call);
  const Tensor result = Reduced(call, call.tensor()).result(dtype, true);
  const std::array<Input, 4> inputs{call.input(), 0, infinity<double>(), -infinity<double>()};
  if (widens(call.tensor().scalar_type(), dtype)) {
    return reduce(call.queue(), Fold::sum, kFunction<ReplaceNonFinite>, result, inputs);
  }
  reduce(call.queue(), Fold::sum, result,
         mapped(call, kFunction<ReplaceNonFinite>, result.dtype, inputs));
}

void count_nonzero(Call& call) {
  reduce(call.queue(), Fold::sum, Reduced(call, call.tensor()).result(at::kLong),
         mapped<IsNonzero>(call, DType::boolean, call.input()));
}

void trace(Call& call) {
  TORCH_CHECK(call.tensor().dim() == 2, "trace: expected a matrix, but got tensor with dim ",
              call.tensor().dim());
  reduce(call.queue(), Fold::sum, call.view(call.result({}, total_type(call))),
         diagonal_of(call.input()));
}

// Serves var and std, with or without the mean.
void spread(Call& call) {
  const at::Tensor& x = call.tensor();
  TORCH_CHECK(x.is_floating_point(), "std and var only support floating point and complex dtypes");
  const Reduced reduced(call, x);
  const auto count = static_cast<double>(reduced.count());
  const double freedom = std::max(count - call.real("correction", 1), 0.0);
  if (freedom == 0) {
    TORCH_WARN(call.schema().name(),
               ": degrees of freedom is <= 0. Correction should be strictly less than the number "
               "of elements reduced.");
  }
  const Tensor result = reduced.result(x.scalar_type(), true);
  const Tensor mean = temporary(call, compute_type(result.dtype), result.sizes);
  const Tensor variance = temporary(call, mean.dtype, result.sizes);
  moments(call.queue(), mean, variance, call.input());
  const bool takes_root = name_has(call, "std");
  map<Multiply>(call.queue(), takes_root ? variance : result, variance, count / freedom);
  if (takes_root) map<Sqrt>(call.queue(), result, variance);
  if (name_has(call, "mean")) copy(call.queue(), reduced.result(x.scalar_type()), mean);
}

// A CPU waits for nothing, so it compares ever larger parts, and stops at one that differs.
bool all_equal(const Call& call, const Tensor& x, const Tensor& other) {
  constexpr i64 kWorthALaunch = 1 << 10;
  const bool serial = is_serial(call.queue());
  const auto compare = [&](const Tensor& ours, const Tensor& theirs) {
    const Tensor all = temporary(call, serial ? compute_type(x.dtype) : DType::boolean, {});
    reduce<Equal>(call.queue(), Fold::minimum, all, ours, theirs);
    return read_number(call, all) != 0;
  };
  if (!serial || x.count() <= kWorthALaunch) return compare(x, other);
  int slowest = 0;
  for (int d = 1; d < x.rank(); ++d) {
    if (x.sizes[slowest] == 1 || (x.sizes[d] > 1 && x.strides[d] > x.strides[slowest])) slowest = d;
  }
  const i64 head = ceil_div(x.sizes[slowest], 4);
  const i64 rest = x.sizes[slowest] - head;
  return all_equal(call, x.narrowed(slowest, 0, head), other.narrowed(slowest, 0, head)) &&
         compare(x.narrowed(slowest, head, rest), other.narrowed(slowest, head, rest));
}

void are_equal(Call& call) {
  const Tensor x = call.input();
  const Tensor other = call.input("other");
  if (x.sizes != other.sizes || x.count() == 0) return call.give(x.sizes == other.sizes);
  call.give(all_equal(call, x, other));
}

// The message outlives the call, since a GPU's fault is raised later.
void assert_nonzero(Call& call) {
  static std::mutex mutex;
  static std::set<std::string> messages;
  TORCH_CHECK(call.tensor().numel() == 1, "Boolean value of Tensor with ", call.tensor().numel(),
              " values is ambiguous");
  std::unique_lock lock(mutex);
  const std::string& message =
      *messages
           .insert(call.has("assert_msg")
                       ? call["assert_msg"].toStringRef()
                       : "Expected Tensor with single nonzero value, but got zero")
           .first;
  lock.unlock();
  require(call.queue(), mapped<IsNonzero>(call, DType::boolean, call.input()),
          {message.c_str(), call.schema().name().c_str()});
}

template <SoftmaxKind Kind>
void softmax_forward(Call& call) {
  const at::Tensor x =
      call.has("dtype") ? call.tensor().to(call["dtype"].toScalarType()) : call.tensor();
  TORCH_CHECK_NOT_IMPLEMENTED(x.is_floating_point(), "softmax is not implemented for ", x.dtype());
  const int dim = call.dim(x);
  const at::Tensor result =
      call.result(dims_of(x.sizes()), call.flag("half_to_float") ? at::kFloat : x.scalar_type());
  softmax(call.queue(), Kind, call.line(result), call.line(x), dim);
}

template <SoftmaxKind Kind>
void softmax_backward(Call& call) {
  const at::Tensor& y = call.tensor("output");
  const int dim = call.dim(y);
  softmax_gradient(call.queue(), Kind,
                   call.line(call.result(dims_of(y.sizes()), call.destination()->scalar_type())),
                   call.line(call.tensor("grad_output")), call.line(y), dim);
}

const Operators kReductionOperators{
    {"sum", total<Fold::sum>, Takes::words},
    {"mean", total<Fold::sum, true>},
    {"prod", total<Fold::product>, Takes::words},
    {"amax max", extreme<Fold::maximum>},
    {"amin min", extreme<Fold::minimum>},
    {"argmax", place_of_extreme<Fold::maximum>},
    {"argmin", place_of_extreme<Fold::minimum>},
    {"any.out any.dims_out any.all_out", any_or_all<Fold::maximum>, Takes::words},
    {"all.out all.dims_out all.all_out", any_or_all<Fold::minimum>, Takes::words},
    {"cumsum", cumulative<Fold::sum>, Takes::words},
    {"cumprod", cumulative<Fold::product>, Takes::words},
    {"_logcumsumexp", cumulative<Fold::sum, true>},
    {"_cummax_helper. _cummin_helper.", cumulative_extreme},
    {"aminmax", both_extremes},
    {"nansum", sum_of_numbers},
    {"count_nonzero.dim_IntList", count_nonzero, Takes::words},
    {"trace.", trace},
    {"var std var_mean std_mean", spread},
    {"equal.", are_equal, Takes::words},
    {"_assert_async. _assert_async.msg", assert_nonzero},
    {"_softmax", softmax_forward<SoftmaxKind::plain>},
    {"_safe_softmax.", softmax_forward<SoftmaxKind::masked>},
    {"_log_softmax", softmax_forward<SoftmaxKind::logarithmic>},
    {"_softmax_backward_data", softmax_backward<SoftmaxKind::plain>},
    {"_log_softmax_backward_data", softmax_backward<SoftmaxKind::logarithmic>},
};

}  // namespace
}  // namespace smalt::shim
