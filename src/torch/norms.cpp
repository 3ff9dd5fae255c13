// Norms, distances, and what is normalised by them.
#include "idioms.hpp"
#include "tensor/distances.hpp"

namespace smalt::shim {
namespace {

// Over the dimensions where the result has size 1.
void take_norms(const Call& call, const Tensor& result, const Tensor& x, double p) {
  const Queue& queue = call.queue();
  if (x.count() == 0 && p >= 0) return copy(queue, result, 0);
  if (p == 0) return reduce<IsNonzero>(queue, Fold::sum, result, x);
  if (p == 1) return reduce<Abs>(queue, Fold::sum, result, x);
  if (std::isinf(p)) return reduce<Abs>(queue, p > 0 ? Fold::maximum : Fold::minimum, result, x);
  const DType type = compute_type(result.dtype);
  const Tensor sums = result.dtype == type ? result : temporary(call, type, result.sizes);
  p == 2 ? reduce<Square>(queue, Fold::sum, sums, x)
         : reduce<AbsolutePower>(queue, Fold::sum, sums, x, p);
  p == 2 ? map<Sqrt>(queue, result, sums) : map<Power>(queue, result, sums, 1 / p);
}

// The shape of a tensor's norms over all dimensions but one.
Dims all_but(const Tensor& x, int dim) {
  Dims sizes = Dims::filled(x.rank(), 1);
  sizes[dim] = x.sizes[dim];
  return sizes;
}

void vector_norm(Call& call) {
  const ScalarType dtype =
      call.has("dtype") ? call["dtype"].toScalarType() : call.tensor().scalar_type();
  TORCH_CHECK(c10::isFloatingType(dtype), call.schema().name(),
              ": expected a floating point dtype, but got ", dtype);
  const at::Tensor x =
      widens(call.tensor().scalar_type(), dtype) ? call.tensor() : call.tensor().to(dtype);
  take_norms(call, Reduced(call, x).result(dtype), call.view(x),
             call.real(call.has("ord") ? "ord" : "p", 2));
}

void renorm(Call& call) {
  require_floating(call, call.tensor());
  const Tensor x = call.line(call.tensor());
  limit_norms(call, call.line(call.result_like(call.tensor())), x,
              all_but(x, call.dim(call.tensor())), call.real("p"), call.real("maxnorm"));
}

void weight_norm(Call& call) {
  const at::Tensor& direction = call.tensor("v");
  const at::Tensor& length = call.tensor("g");
  require_floating(call, direction);
  const Tensor v = call.view(direction);
  const Dims sizes = all_but(v, call.dim(direction));
  const Tensor result = call.view(call.result(v.sizes, direction.scalar_type()));
  const Tensor norms =
      call.view(call.result(dims_of(length.sizes()),
                            length.dtype() == at::kDouble ? at::kDouble : at::kFloat))
          .viewed(sizes);
  take_norms(call, norms, v, 2);
  map<ScaledQuotient>(call.queue(), result, v, reshaped(call, call.view(length), sizes), norms, 1);
}

void weight_norm_backward(Call& call) {
  const Queue& queue = call.queue();
  const Tensor v = call.input("saved_v");
  const Tensor gradient = call.input("grad_w");
  const Dims sizes = all_but(v, call.dim(call.tensor("saved_v")));
  const Tensor norms = reshaped(call, call.input("saved_norms"), sizes);
  const Tensor along = temporary(call, compute_type(v.dtype), sizes);
  reduce<ScaledQuotient>(queue, Fold::sum, along, gradient, v, norms, 1);
  const Tensor factor =
      mapped<Divide>(call, along.dtype, reshaped(call, call.input("saved_g"), sizes), norms);
  map<Combine>(queue, call.view(call.result(v.sizes, call.tensor("saved_v").scalar_type())),
               gradient, factor, v,
               mapped<ScaledQuotient>(call, along.dtype, along, factor, norms, -1));
  give_copy(call, along, call.input("saved_g").sizes, call.tensor("saved_g").scalar_type());
}

void distances_between_rows(Call& call) {
  const bool has_other = call.has("x2");
  const at::Tensor& x = call.tensor(has_other ? "x1" : "self");
  const at::Tensor& other = call.tensor(has_other ? "x2" : "self");
  const double p = call.real("p");
  require_floating(call, x);
  require_same_dtype(call, x, other);
  TORCH_CHECK(p >= 0 && (has_other ? std::min(x.dim(), other.dim()) >= 2 : x.dim() == 2) &&
                  x.size(-1) == other.size(-1),
              call.schema().name(), " needs p >= 0 and rows of one length, but got ", p, ", ",
              x.sizes(), " and ", other.sizes());
  const Dims batch = broadcast(dims_of(x.sizes().slice(0, x.dim() - 2)),
                               dims_of(other.sizes().slice(0, other.dim() - 2)));
  const auto batch_of = [&](i64 rows, i64 columns) {
    Dims sizes = batch;
    for (const i64 size : {rows, columns}) sizes.push_back(size);
    return sizes;
  };
  const i64 rows = x.size(-2);
  DistanceTask task{.one = call.view(x).expanded(batch_of(rows, x.size(-1))), .p = p};
  if (has_other) task.other = call.view(other).expanded(batch_of(other.size(-2), x.size(-1)));
  const Dims pairs = has_other ? batch_of(rows, other.size(-2)) : Dims{rows * (rows - 1) / 2};
  if (call.has("grad")) {
    task.distances = call.input(has_other ? "cdist" : "pdist").expanded(pairs);
    task.of_distances = call.input("grad").expanded(pairs);
    task.of_one = call.view(call.result(task.one.sizes, x.scalar_type()));
  } else {
    task.distances = call.view(call.result(pairs, x.scalar_type()));
  }
  measure_distances(call.queue(), task);
}

const Operators kNormOperators{
    {"linalg_vector_norm norm.out norm.dtype_out", vector_norm},
    {"renorm", renorm},
    {"_weight_norm_interface.", weight_norm},
    {"_weight_norm_interface_backward.", weight_norm_backward},
    {"_cdist_forward. _cdist_backward. _pdist_forward. _pdist_backward.", distances_between_rows},
};

}  // namespace

void limit_norms(const Call& call, const Tensor& result, const Tensor& x, const Dims& sizes,
                 double p, double most) {
  const Tensor norms = temporary(call, compute_type(x.dtype), sizes);
  take_norms(call, norms, x, p);
  const Tensor factors =
      mapped<Divide>(call, norms.dtype, most, mapped<Add>(call, norms.dtype, norms, 1e-7, 1));
  map<Where>(call.queue(), factors, mapped<Greater>(call, DType::boolean, norms, most), factors, 1);
  map<Multiply>(call.queue(), result, x, factors);
}

}  // namespace smalt::shim
