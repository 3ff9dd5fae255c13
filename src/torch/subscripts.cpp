// Subscripts that are tensors or masks, and the other operators that take masks.
#include <ATen/ExpandUtils.h>

#include "idioms.hpp"

namespace smalt::shim {
namespace {

bool is_mask(const at::Tensor& index) {
  return index.dtype() == at::kBool || index.dtype() == at::kByte;
}

// The argument "indices" of x[indices].
class Subscripts {
 public:
  explicit Subscripts(const Call& call) : call_(call) {
    const at::Tensor& x = call.tensor();
    TORCH_CHECK(
        !x.is_cpu(),
        "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
    int dim = 0;
    for (const c10::IValue& value : call["indices"].toListRef()) {
      const bool is_given = value.isTensor() && value.toTensor().defined();
      const int covered =
          is_given && is_mask(value.toTensor()) ? static_cast<int>(value.toTensor().dim()) : 1;
      TORCH_CHECK_INDEX(dim + covered <= x.dim(), "too many indices for tensor of dimension ",
                        x.dim());
      if (is_given) {
        const at::Tensor& index = value.toTensor();
        TORCH_CHECK_INDEX(is_mask(index) || index.dtype() == at::kLong || index.dtype() == at::kInt,
                          "tensors used as indices must be long, int, byte or bool tensors");
        TORCH_CHECK_INDEX(!is_mask(index) || index.sizes() == x.sizes().slice(dim, covered),
                          "The shape of the mask ", index.sizes(),
                          " does not match the shape of the indexed tensor ", x.sizes(),
                          " at index ", dim);
        given_.push_back({index.is_cpu() ? index.to(x.device()) : index, dim});
      }
      dim += covered;
    }
  }

  bool is_one_mask() const { return given_.size() == 1 && is_mask(given_[0].index); }
  bool is_one_whole_mask() const {
    return is_one_mask() && given_[0].index.dim() == call_.tensor().dim();
  }
  // In a shape that broadcasts to x's.
  Tensor lone_mask() const {
    return with_rank(call_.view(given_[0].index),
                     static_cast<int>(call_.tensor().dim()) - given_[0].dim);
  }

  void require_apart(const at::Tensor& written) const {
    for (const Given& given : given_) at::assert_no_overlap(written, given.index);
  }

  // Works out what follows. For a mask, that waits for the device.
  void resolve() {
    const Tensor x = call_.input();
    indexed_ = x;
    std::vector<Indices::Pick> picks = integer_picks();
    Dims common;
    u32 picked = 0;
    for (const auto& [index, dim, named_dim] : picks) {
      picked |= 1U << dim;
      try {
        common = broadcast(common, index.sizes);
      } catch (const std::invalid_argument& error) {
        TORCH_CHECK_INDEX(false, "shape mismatch: indexing tensors of ", error.what());
      }
    }
    // Adjacent subscripts take their dimensions' place, and separated ones go first.
    const int count = static_cast<int>(picks.size());
    at_ = count > 0 && picks.back().dim - picks[0].dim < count ? picks[0].dim : 0;
    for (int d = x.rank() - 1; d >= 0; --d) {
      if ((picked >> d & 1) != 0) indexed_ = indexed_.selected(d, 0);
    }
    const int after = indexed_.rank() - at_;
    sizes_ = indexed_.sizes;
    strides_ = indexed_.strides;
    for (int d = common.size() - 1; d >= 0; --d) {
      sizes_.insert(at_, common[d]);
      strides_.insert(at_, 0);
    }
    if (count > 0 && indexed_.rank() == 0) strides_ = picks[0].index.expanded(common).strides;
    // The two tensors are brought to one rank, by dimensions of size 1.
    missing_ = std::max(count - common.size(), 0);
    for (int d = count; d < common.size(); ++d) indexed_ = indexed_.with_unit(at_);
    for (int k = 0; k < count; ++k) {
      auto& [index, dim, named_dim] = picks[k];
      TORCH_CHECK_INDEX(x.sizes[dim] > 0 || common.product() == 0,
                        "index is out of bounds for dimension ", dim, " with size 0");
      indexed_.sizes.insert(at_ + k, x.sizes[dim]);
      indexed_.strides.insert(at_ + k, x.strides[dim]);
      index = with_rank(index, index.rank() + after);
      dim = at_ + k;
    }
    indices_ = checked_indices(call_, std::move(picks));
    indices_.wraps = true;
  }

  const Dims& sizes() const { return sizes_; }
  // Whose order a new result follows.
  const Dims& strides() const { return strides_; }

  void gather_into(const Tensor& result) const {
    if (indices_.picks.empty()) return copy(call_.queue(), result, indexed_);
    gather(call_.queue(), padded(result), indexed_, indices_);
  }

  void scatter_from(const Tensor& values, std::optional<Fold> fold) const {
    TORCH_CHECK(values.rank() <= sizes_.size() && broadcast(sizes_, values.sizes) == sizes_,
                "shape mismatch: value tensor of shape ", values.sizes,
                " cannot be broadcast to indexing result of shape ", sizes_);
    TORCH_CHECK_INDEX(!indices_.picks.empty(), "at least one index must be provided");
    scatter(call_.queue(), indexed_, padded(values.expanded(sizes_)), indices_, fold);
  }

 private:
  struct Given {
    at::Tensor index;
    int dim;
  };

  std::vector<Indices::Pick> integer_picks() const {
    std::vector<Indices::Pick> picks;
    picks.reserve(call_.tensor().dim());
    for (const auto& [index, dim] : given_) {
      const Tensor values = call_.view(index);
      if (!is_mask(index)) {
        picks.push_back({values, dim});
        continue;
      }
      const Nonzeros nonzeros(call_.queue(), values);
      const Tensor coordinates = temporary(call_, DType::int64, {values.rank(), nonzeros.count()});
      nonzeros.locate(coordinates, values.sizes);
      for (int d = 0; d < values.rank(); ++d)
        picks.push_back({coordinates.selected(0, d), dim + d});
    }
    return picks;
  }

  Tensor padded(Tensor plain) const {
    for (int d = 0; d < missing_; ++d) plain = plain.with_unit(at_);
    return plain;
  }

  const Call& call_;
  c10::SmallVector<Given, 2> given_;
  Tensor indexed_;
  Indices indices_;
  Dims sizes_;
  Dims strides_;
  int at_ = 0;
  int missing_ = 0;
};

void select_by_mask(Call& call, const Tensor& mask) {
  const Dims sizes = broadcast(call.input().sizes, mask.sizes);
  const Tensor offsets = Nonzeros(call.queue(), mask.expanded(sizes)).offsets();
  const at::Tensor result = call.result(offsets.sizes, call.tensor().scalar_type());
  at::assert_no_overlap(result, call.tensor());
  gather(call.queue(), call.view(result), as_vector(call, call.input().expanded(sizes)),
         unchecked_indices({{offsets, 0}}));
}

void subscript(Call& call) {
  const at::Tensor& x = call.tensor();
  Subscripts subscripts(call);
  if (const at::Tensor* out = call.destination()) subscripts.require_apart(*out);
  if (subscripts.is_one_whole_mask() && x.is_contiguous()) {
    return select_by_mask(call, subscripts.lone_mask());
  }
  subscripts.resolve();
  const bool is_new = call.destination() == nullptr;
  const at::Tensor result = call.result(subscripts.sizes(), x.scalar_type());
  at::assert_no_overlap(result, x);
  if (is_new && result.dim() > 1) {
    result.unsafeGetTensorImpl()->set_sizes_and_strides(
        sizes_of(subscripts.sizes()),
        at::infer_dense_strides(result.sizes(), sizes_of(subscripts.strides())));
  }
  subscripts.gather_into(call.view(result));
}

void assign_to_subscript(Call& call) {
  const at::Tensor& x = call.tensor();
  const at::Tensor& given = call.tensor("values");
  TORCH_CHECK(given.dtype() == x.dtype(),
              "Index put requires the source and destination dtypes match, got ", x.scalar_type(),
              " for the destination and ", given.scalar_type(), " for the source.");
  Subscripts subscripts(call);
  const bool is_number = given.is_cpu() && given.dim() == 0;
  Tensor values =
      is_number ? filled(call, call.input().dtype, {}, constant(given.item())) : call.view(given);
  // PyTorch's check of overlap passes whatever is not contiguous.
  if (given.is_alias_of(x)) values = filled(call, values.dtype, values.sizes, values);
  call.give(x);
  const bool accumulates = call.flag("accumulate");
  if (subscripts.is_one_mask() && values.count() == 1 && !accumulates) {
    return map<Where>(call.queue(), call.input(), subscripts.lone_mask(), values.viewed({}),
                      call.input());
  }
  at::assert_no_overlap(x, given);
  subscripts.require_apart(x);
  subscripts.resolve();
  subscripts.scatter_from(values, accumulates ? std::optional(Fold::sum) : std::nullopt);
}

Tensor boolean_mask(const Call& call) {
  TORCH_CHECK(call.tensor("mask").dtype() == at::kBool, call.schema().name(),
              ": expected BoolTensor for mask, but got ", call.tensor("mask").scalar_type());
  return call.input("mask");
}

void masked_select(Call& call) {
  if (const at::Tensor* out = call.destination()) at::assert_no_overlap(*out, call.tensor("mask"));
  select_by_mask(call, boolean_mask(call));
}

// The source bounds the number of places, so this need not wait for their count.
void masked_scatter(Call& call) {
  require_same_dtype(call, call.tensor(), call.tensor("source"));
  const Tensor self = call.view(call.result_like(call.tensor()));
  const Nonzeros nonzeros(call.queue(), boolean_mask(call).expanded(self.sizes));
  const Tensor source = as_vector(call, call.input("source"));
  const Tensor offsets = filled(call, DType::int64, {std::min(source.count(), self.count())}, -1);
  nonzeros.locate(
      offsets, {self.count()},
      {"masked_scatter_: the mask has {value} ones, but the source only {limit} elements",
       call.schema().name().c_str()});
  const Tensor all = as_vector(call, self);
  Indices indices{{{offsets, 0}}};
  indices.ignored = -1;
  scatter(call.queue(), all, source.narrowed(0, 0, offsets.count()), indices, std::nullopt);
  if (all.data != self.data) copy(call.queue(), self, all.viewed(self.sizes));
}

void nonzero(Call& call) {
  const Tensor x = call.input();
  const Nonzeros nonzeros(call.queue(), x);
  const i64 count = call.has("size") ? call.integer("size") : nonzeros.count();
  TORCH_CHECK(count >= 0, "nonzero_static: size must not be negative, but is ", count);
  const bool is_by_columns = call.destination() == nullptr && !call.has("size");
  const at::Tensor result = call.result({count, x.rank()}, at::kLong);
  at::assert_no_overlap(result, call.tensor());
  if (is_by_columns) {
    result.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef{count, x.rank()},
                                                        at::IntArrayRef{1, count});
    return nonzeros.locate(call.view(result).transposed(0, 1), x.sizes);
  }
  const Tensor columns = filled(call, DType::int64, {x.rank(), count},
                                call.has("size") ? call.integer("fill_value") : 0);
  nonzeros.locate(columns, x.sizes);
  copy(call.queue(), call.view(result), columns.transposed(0, 1));
}

const Operators kSubscriptOperators{
    {"index.Tensor index.Tensor_out", subscript, Takes::words},
    {"_index_put_impl_.", assign_to_subscript, Takes::words},
    {"masked_select", masked_select, Takes::words},
    {"masked_scatter_.", masked_scatter, Takes::words},
    {"nonzero nonzero_static", nonzero, Takes::words},
};

}  // namespace
}  // namespace smalt::shim
