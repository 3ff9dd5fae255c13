// Gathers and scatters along one dimension.
#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

// The index_ operators take a vector of indices, which holds for every line along "dim".
bool takes_vector(const Call& call) { return name_has(call, "::index_"); }

Indices indices_of(const Call& call) {
  const at::Tensor& index = call.tensor("index");
  const int dim = call.dim(call.tensor());
  if (!takes_vector(call)) return checked_indices(call, {{call.line(index), dim}});
  TORCH_CHECK_INDEX(index.dim() <= 1, call.schema().name(), ": Index is supposed to be a vector");
  return checked_indices(
      call, {{with_rank(call.line(index), static_cast<int>(call.tensor().dim()) - dim), dim}});
}

// For calls that move no element, and so launch no kernel that would check.
bool is_in_range(const at::Tensor& index, i64 size) {
  return index.numel() == 0 ||
         (index.min().item().toLong() >= 0 && index.max().item().toLong() < size);
}

// PyTorch's out= forms make these checks for no device but its own.
void require_fit(const Call& call, const Tensor& indexed, const Dims& sizes, int dim) {
  bool fits = indexed.rank() == sizes.size();
  for (int d = 0; fits && d < sizes.size(); ++d) fits = d == dim || sizes[d] <= indexed.sizes[d];
  TORCH_CHECK(fits, call.schema().name(), ": elements of shape ", sizes, " do not fit in ",
              indexed.sizes, " apart from dimension ", dim);
}

void take_along(Call& call) {
  const at::Tensor& self = call.tensor();
  const at::Tensor& index = call.tensor("index");
  const Indices indices = indices_of(call);
  const int dim = indices.picks[0].dim;
  refuse_sparse_gradients(call, "sparse_grad", self);
  Dims sizes = dims_of((takes_vector(call) ? self : index).sizes());
  if (takes_vector(call) && self.dim() > 0) sizes[dim] = index.numel();
  TORCH_CHECK(self.dim() > 0 || !takes_vector(call) || index.numel() == 1,
              "index_select(): Index to scalar can have only 1 value, got ", index.numel());
  const at::Tensor result = call.result(sizes, self.scalar_type());
  at::assert_no_overlap(result, self);
  at::assert_no_overlap(result, index);
  if (index.numel() == 0) return;
  const Tensor indexed = call.line(self);
  const Tensor plain = call.line(result);
  TORCH_CHECK(self.numel() > 0 || self.dim() == 1 || is_in_range(index, indexed.sizes[dim]),
              call.schema().name(), ": an index is out of bounds for dimension ", dim,
              " with size ", indexed.sizes[dim]);
  require_fit(call, indexed, plain.sizes, dim);
  gather(call.queue(), plain, indexed, indices);
}

std::optional<Fold> fold_of(const Call& call) {
  if (!call.has("reduce")) return name_has(call, "_add") ? std::optional(Fold::sum) : std::nullopt;
  const std::string& name = call["reduce"].toStringRef();
  if (name == "add" || name == "sum" || name == "mean") return Fold::sum;
  if (name == "multiply" || name == "prod") return Fold::product;
  TORCH_CHECK(name == "amax" || name == "amin",
              "reduce argument must be either sum, prod, mean, amax or amin, got ", name);
  return name == "amax" ? Fold::maximum : Fold::minimum;
}

// The argument "value", as one element of self's type.
Tensor value_of(const Call& call) {
  const c10::IValue& value = call["value"];
  const DType dtype = call.input().dtype;
  if (value.isTensor()) {
    TORCH_CHECK(value.toTensor().dim() == 0, call.schema().name(),
                " only supports a 0-dimensional value tensor, but got ", value.toTensor().sizes());
    if (!value.toTensor().is_cpu()) return filled(call, dtype, {}, call.input("value"));
  }
  const at::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
  return filled(call, dtype, {}, constant(converted(number, call.tensor().scalar_type())));
}

// What is scattered, in the shape that the indices broadcast to.
Tensor values_of(const Call& call, const Tensor& index) {
  if (call.has("value")) return value_of(call).expanded(index.sizes);
  Tensor values = call.line(call.tensor(takes_vector(call) ? "source" : "src"));
  if (!takes_vector(call)) {
    TORCH_CHECK(values.rank() == index.rank(),
                "Index tensor must have the same number of dimensions as src tensor");
    for (int d = 0; d < values.rank(); ++d) {
      TORCH_CHECK(index.sizes[d] <= values.sizes[d], "Expected index ", index.sizes,
                  " to be no larger than src ", values.sizes);
    }
    values.sizes = index.sizes;
  }
  if (call.real("alpha", 1) == 1) return values;
  const at::Scalar alpha = call["alpha"].toScalar();
  return mapped<Multiply>(
      call, values.dtype, values,
      constant(is_floating(values.dtype) ? alpha : converted(alpha, call.tensor().scalar_type())));
}

void put_along(Call& call) {
  const Queue& queue = call.queue();
  const at::Tensor& self = call.tensor();
  const Indices indices = indices_of(call);
  const auto& [index, dim, named_dim] = indices.picks[0];
  const std::optional<Fold> fold = fold_of(call);
  const at::Tensor result = call.result_like(self);
  const Tensor indexed = call.line(result);
  if (!result.is_same(self)) copy(queue, indexed, call.line(self));
  if (index.count() == 0) return;
  TORCH_CHECK_INDEX(self.numel() > 0 || !name_has(call, "index_reduce") ||
                        is_in_range(call.tensor("index"), indexed.sizes[dim]),
                    "an index is out of bounds for dimension ", dim, " with size ",
                    indexed.sizes[dim]);

  const Tensor values = values_of(call, index);
  require_fit(call, indexed, values.sizes, dim);
  const auto repeated = [&](DType dtype, const Input& number) {
    return filled(call, dtype, {}, number).expanded(values.sizes);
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
    const Tensor counts = filled(call, DType::int64, indexed.sizes, !drops_self);
    scatter(queue, counts, repeated(DType::int64, 1), indices, Fold::sum);
    map<Maximum>(queue, counts, counts, 1);
    is_floating(indexed.dtype) ? map<Divide>(queue, indexed, indexed, counts)
                               : map<FlooredQuotient>(queue, indexed, indexed, counts);
  }
}

void index_fill(Call& call) {
  const at::Tensor& index = call.tensor("index");
  TORCH_CHECK_INDEX(index.dtype() == at::kLong || index.dtype() == at::kInt,
                    "index_fill_(): Expected dtype int64 for index, but got ", index.scalar_type());
  at::assert_no_overlap(call.tensor(), index);
  Indices indices = indices_of(call);
  indices.wraps = true;
  const Tensor indexed = call.line(call.tensor());
  Dims sizes = indexed.sizes;
  sizes[indices.picks[0].dim] = index.numel();
  scatter(call.queue(), indexed, value_of(call).expanded(sizes), indices, std::nullopt);
  call.give(call.tensor());
}

// Those of take and put_, which count a tensor's elements.
Indices flat_indices(const Call& call, const Tensor& index) {
  TORCH_CHECK(index.dtype == DType::int64, call.schema().name(),
              ": Expected a long tensor for index, but got ", index.dtype);
  Indices indices = checked_indices(call, {{index, 0}});
  indices.wraps = true;
  return indices;
}

void take_flat(Call& call) {
  const at::Tensor& index = call.tensor("index");
  const Indices indices = flat_indices(call, call.line(index));
  const at::Tensor result = call.result(dims_of(index.sizes()), call.tensor().scalar_type());
  for (const at::Tensor* read : {&call.tensor(), &index}) at::assert_no_overlap(result, *read);
  const Tensor plain = call.line(result);
  gather(call.queue(), plain, with_rank(as_vector(call, call.input()), plain.rank()), indices);
}

void put_flat(Call& call) {
  const Tensor self = call.view(call.result_like(call.tensor()));
  const Tensor source = as_vector(call, call.input("source"));
  const Indices indices = flat_indices(call, as_vector(call, call.input("index")));
  TORCH_CHECK_INDEX(source.count() == call.tensor("index").numel(),
                    "put_(): Expected source and index to have the same number of elements");
  for (const char* read : {"index", "source"})
    at::assert_no_overlap(call.tensor(), call.tensor(read));
  const Tensor all = as_vector(call, self);
  scatter(call.queue(), all, source, indices,
          call.flag("accumulate") ? std::optional(Fold::sum) : std::nullopt);
  if (all.data != self.data) copy(call.queue(), self, all.viewed(self.sizes));
}

void repeat_interleave(Call& call) {
  const Tensor repeats = call.input("repeats");
  TORCH_CHECK(repeats.rank() == 1, "repeat_interleave only accept 1D vector as repeat");
  TORCH_CHECK(repeats.dtype == DType::int64 || repeats.dtype == DType::int32,
              "repeats has to be Long or Int tensor");
  require_within(call, repeats, 0, 0, std::numeric_limits<i64>::max(),
                 "repeats can not be negative");
  const Tensor ends = temporary(call, DType::int64, repeats.sizes);
  scan(call.queue(), Fold::sum, ends, repeats, 0);
  i64 total = 0;
  if (ends.count() > 0) {
    const Tensor last = ends.selected(0, ends.count() - 1);
    total = call.has("output_size") ? call.integer("output_size")
                                    : static_cast<i64>(read_number(call, last));
    if (call.has("output_size")) {
      require_within(call, last, total, total, total, "output_size must be the sum of the repeats");
    }
  }
  const Tensor result = call.view(call.result({total}, call.tensor("repeats").scalar_type()));
  // A place belongs to the element that follows all those which end by it.
  const Tensor ending = filled(call, DType::int64, {total}, 0);
  scatter(call.queue(), ending, filled(call, DType::int64, {}, 1).expanded(ends.sizes),
          {{{ends, 0}}}, Fold::sum);
  scan(call.queue(), Fold::sum, result, ending, 0);
}

const Operators kIndexingOperators{
    {"gather index_select", take_along, Takes::words},
    {"scatter scatter_add index_add index_copy", put_along, Takes::words},
    {"scatter_reduce index_reduce", put_along},
    {"index_fill_.int_Scalar index_fill_.int_Tensor", index_fill, Takes::words},
    {"take", take_flat, Takes::words},
    {"put_.", put_flat, Takes::words},
    {"repeat_interleave.Tensor", repeat_interleave},
};

}  // namespace
}  // namespace smalt::shim
