// Reductions, scans, sorting and softmax.
#include <ATen/WrapDimUtilsMulti.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

// What "dim" and "keepdim" make of a tensor.
class Reduced {
 public:
  Reduced(Call& call, const at::Tensor& x, bool empty_list_means_all = true)
      : call_(call), rank_(static_cast<int>(x.dim())) {
    const c10::IValue& dim = call["dim"];
    const at::DimVector dims = dim.isInt()    ? at::DimVector{dim.toInt()}
                               : dim.isNone() ? at::DimVector{}
                                              : dim.toDimVector();
    const bool all = dims.empty() && (dim.isNone() || empty_list_means_all);
    chosen_ = at::dim_list_to_bitset(dims, rank_);
    if (dims.empty()) all ? chosen_.set() : chosen_.reset();
    for (int d = 0; d < rank_; ++d) {
      if (chosen_[d]) count_ *= x.size(d);
      if (!chosen_[d] || call.flag("keepdim")) sizes_.push_back(chosen_[d] ? 1 : x.size(d));
    }
  }

  i64 count() const { return count_; }

  void require_elements() const {
    TORCH_CHECK(count_ > 0 || call_.has("dim"), call_.schema().name(),
                ": Expected reduction dim to be specified for input.numel() == 0.");
    TORCH_CHECK_INDEX(count_ > 0, call_.schema().name(),
                      ": Expected reduction dim to have non-zero size.");
  }

  // The call's next result, with the reduced dimensions kept.
  Tensor result(ScalarType dtype) const {
    Tensor kept = call_.view(call_.has("dim") ? call_.result(sizes_, dtype)
                                              : call_.castable_result(sizes_, dtype));
    for (int d = 0; kept.rank() < rank_; ++d) {
      if (chosen_[d]) kept = kept.with_unit(d);
    }
    return kept;
  }

 private:
  Call& call_;
  int rank_;
  std::bitset<at::dim_bitset_size> chosen_;
  Dims sizes_;
  i64 count_ = 1;
};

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

void running_extreme(Call& call) {
  const at::Tensor& x = call.tensor();
  scan(call.queue(), call.flag("largest") ? Fold::maximum : Fold::minimum,
       call.line(call.result_like(x)), call.line(x), call.dim(x));
}

void sort_or_top(Call& call) {
  const at::Tensor& x = call.tensor();
  const int dim = call.dim(x);
  Dims sizes = dims_of(x.sizes());
  if (call.has("k")) {
    TORCH_CHECK(call.integer("k") >= 0 && call.integer("k") <= call.line(x).sizes[dim],
                "selected index k out of range");
    if (x.dim() > 0) sizes[dim] = call.integer("k");
  }
  const at::Tensor values = call.result(sizes, x.scalar_type());
  sort(call.queue(), call.line(values), call.line(call.result(sizes, at::kLong)), call.line(x), dim,
       call.flag("descending") || call.flag("largest"));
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
    {"smalt_device::running_extreme", running_extreme},
    {"sort topk", sort_or_top},
    {"_softmax", softmax_forward<SoftmaxKind::plain>},
    {"_safe_softmax.", softmax_forward<SoftmaxKind::masked>},
    {"_log_softmax", softmax_forward<SoftmaxKind::logarithmic>},
    {"_softmax_backward_data", softmax_backward<SoftmaxKind::plain>},
    {"_log_softmax_backward_data", softmax_backward<SoftmaxKind::logarithmic>},
};

}  // namespace
}  // namespace smalt::shim
