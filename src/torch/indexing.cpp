// Gathers and scatters.
#include <ATen/Context.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

// The index_ operators take a vector of indices, which holds for every line along "dim".
bool takes_vector(const Call& call) { return call.schema().name().starts_with("aten::index_"); }

Indices indices_of(const Call& call) {
  const at::Tensor& index = call.tensor("index");
  Indices indices{call.line(index), call.dim(call.tensor())};
  indices.deterministic = at::globalContext().deterministicAlgorithms();
  if (takes_vector(call)) {
    TORCH_CHECK_INDEX(index.dim() <= 1, call.schema().name(), ": Index is supposed to be a vector");
    for (i64 d = indices.dim + 1; d < call.tensor().dim(); ++d)
      indices.index = indices.index.with_unit(1);
  }
  return indices;
}

// For calls that move no element, and so launch no kernel that would check.
bool is_in_range(const at::Tensor& index, i64 size) {
  return index.numel() == 0 ||
         (index.min().item().toLong() >= 0 && index.max().item().toLong() < size);
}

void take_along(Call& call) {
  const at::Tensor& self = call.tensor();
  const at::Tensor& index = call.tensor("index");
  const Indices indices = indices_of(call);
  Dims sizes = dims_of((takes_vector(call) ? self : index).sizes());
  if (takes_vector(call) && self.dim() > 0) sizes[indices.dim] = index.numel();
  const at::Tensor result = call.result(sizes, self.scalar_type());
  at::assert_no_overlap(result, self);
  at::assert_no_overlap(result, index);
  const i64 size = call.line(self).sizes[indices.dim];
  TORCH_CHECK(self.numel() > 0 || self.dim() == 1 || is_in_range(index, size), call.schema().name(),
              ": an index is out of bounds for dimension ", indices.dim, " with size ", size);
  if (index.numel() > 0) gather(call.queue(), call.line(result), call.line(self), indices);
}

std::optional<Fold> fold_of(const Call& call) {
  if (!call.has("reduce"))
    return call.schema().name().ends_with("_add") ? std::optional(Fold::sum) : std::nullopt;
  const std::string& name = call["reduce"].toStringRef();
  if (name == "add" || name == "sum" || name == "mean") return Fold::sum;
  if (name == "multiply" || name == "prod") return Fold::product;
  TORCH_CHECK(name == "amax" || name == "amin",
              "reduce argument must be either sum, prod, mean, amax or amin, got ", name);
  return name == "amax" ? Fold::maximum : Fold::minimum;
}

// What is scattered, in the shape that the indices broadcast to.
Tensor values_of(const Call& call, const Indices& indices) {
  const Queue& queue = call.queue();
  if (call.has("value")) {
    const Tensor value = Tensor::empty(queue, call.input().dtype, {});
    copy(queue, value, constant(converted(call["value"].toScalar(), call.tensor().scalar_type())));
    return value.expanded(indices.index.sizes);
  }
  Tensor values = call.line(call.tensor(takes_vector(call) ? "source" : "src"));
  if (!takes_vector(call)) {
    TORCH_CHECK(values.rank() == indices.index.rank(),
                "Index tensor must have the same number of dimensions as src tensor");
    for (int d = 0; d < values.rank(); ++d) {
      TORCH_CHECK(indices.index.sizes[d] <= values.sizes[d], "Expected index ", indices.index.sizes,
                  " to be no larger than src ", values.sizes);
    }
    values.sizes = indices.index.sizes;
  }
  if (call.real("alpha", 1) == 1) return values;
  Tensor scaled = Tensor::empty(queue, values.dtype, values.sizes);
  const at::Scalar alpha = call["alpha"].toScalar();
  map<Multiply>(
      queue, scaled, values,
      constant(is_floating(values.dtype) ? alpha : converted(alpha, call.tensor().scalar_type())));
  return scaled;
}

void put_along(Call& call) {
  const Queue& queue = call.queue();
  const at::Tensor& self = call.tensor();
  const Indices indices = indices_of(call);
  const std::optional<Fold> fold = fold_of(call);
  const at::Tensor result = call.result_like(self);
  const Tensor indexed = call.line(result);
  if (!result.is_same(self)) copy(queue, indexed, call.line(self));
  if (indices.index.count() == 0) return;
  const i64 size = indexed.sizes[indices.dim];
  TORCH_CHECK_INDEX(self.numel() > 0 || !call.schema().name().starts_with("aten::index_reduce") ||
                        is_in_range(call.tensor("index"), size),
                    "an index is out of bounds for dimension ", indices.dim, " with size ", size);

  const Tensor values = values_of(call, indices);
  const auto repeated = [&](DType dtype, const Input& number) {
    const Tensor value = Tensor::empty(queue, dtype, {});
    copy(queue, value, number);
    return value.expanded(values.sizes);
  };
  const bool drops_self = call.has("include_self") && !call.flag("include_self");
  if (drops_self) {
    // Any of a place's values is as good a start for an extreme as the identity.
    const bool extreme = fold == Fold::maximum || fold == Fold::minimum;
    scatter(queue, indexed, extreme ? values : repeated(indexed.dtype, fold == Fold::product),
            indices, std::nullopt);
  }
  scatter(queue, indexed, values, indices, fold);
  if (call.has("reduce") && call["reduce"].toStringRef() == "mean") {
    const Tensor counts = Tensor::empty(queue, DType::int64, indexed.sizes);
    copy(queue, counts, !drops_self);
    scatter(queue, counts, repeated(DType::int64, 1), indices, Fold::sum);
    map<Maximum>(queue, counts, counts, 1);
    is_floating(indexed.dtype) ? map<Divide>(queue, indexed, indexed, counts)
                               : map<FlooredQuotient>(queue, indexed, indexed, counts);
  }
}

// For an embedding's gradient. Its forward pass has checked the indices, so this need not wait.
void add_rows(Call& call) {
  scatter(
      call.queue(), call.input(), call.input("source"),
      {call.input("index").with_unit(1), 0, true, at::globalContext().deterministicAlgorithms()},
      Fold::sum);
}

const Operators kIndexingOperators{
    {"smalt_device::add_rows_", add_rows},
    {"gather index_select", take_along, Takes::words},
    {"scatter scatter_add index_add index_copy", put_along, Takes::words},
    {"scatter_reduce index_reduce", put_along},
};

}  // namespace
}  // namespace smalt::shim
