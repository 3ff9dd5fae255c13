#include "idioms.hpp"

#include <ATen/Context.h>
#include <ATen/WrapDimUtilsMulti.h>

namespace smalt::shim {

void require_floating(const Call& call, const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_floating_point(), call.schema().name(),
                              " is not implemented for ", tensor.scalar_type(),
                              "; convert the tensor to floating point");
}

void require_same_dtype(const Call& call, const at::Tensor& tensor, const at::Tensor& other) {
  TORCH_CHECK(tensor.dtype() == other.dtype(), call.schema().name(), ": expected scalar type ",
              tensor.scalar_type(), " but found ", other.scalar_type());
}

void refuse_sparse_gradients(const Call& call, const char* flag, const at::Tensor& source) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !source.requires_grad() || !c10::GradMode::is_enabled() || !call.flag(flag),
      "the smalt device has no sparse gradients; use ", flag,
      "=False, and an optimizer for dense ones");
}

void require_within(const Call& call, const Tensor& one, const Input& other, const Input& low,
                    const Input& high, const char* text) {
  if (one.count() == 0 || other.tensor.count() == 0) return;
  const Tensor holds = temporary(call, DType::boolean, {});
  reduce<BothWithin>(call.queue(), Fold::minimum, holds, one, other, low, high);
  require(call.queue(), holds, {text, call.schema().name().c_str()});
}

void raise_faults_of(Device device) {
  try {
    raise_faults(device);
  } catch (const std::out_of_range& error) {
    TORCH_CHECK_INDEX(false, error.what());
  }
}

Tensor temporary(const Call& call, DType dtype, const Dims& sizes) {
  return Tensor::empty(call.queue(), dtype, sizes);
}

Tensor filled(const Call& call, DType dtype, const Dims& sizes, const Input& value) {
  Tensor made = temporary(call, dtype, sizes);
  copy(call.queue(), made, value);
  return made;
}

Tensor mapped(const Call& call, const Function& function, DType dtype, Inputs inputs) {
  Dims sizes;
  for (const Input& input : inputs) sizes = broadcast(sizes, input.tensor.sizes);
  Tensor made = temporary(call, dtype, sizes);
  map(call.queue(), function, made, inputs);
  return made;
}

Tensor reshaped(const Call& call, const Tensor& tensor, const Dims& sizes) {
  return tensor.sizes == sizes ? tensor : densely(call.queue(), tensor, tensor.dtype).viewed(sizes);
}

Tensor with_rank(Tensor tensor, int rank) {
  while (tensor.rank() < rank) {
    tensor.sizes.push_back(1);
    tensor.strides.push_back(0);
  }
  return tensor;
}

Tensor diagonal_of(Tensor matrix) {
  matrix.sizes = {std::min(matrix.sizes[0], matrix.sizes[1])};
  matrix.strides = {matrix.strides[0] + matrix.strides[1]};
  return matrix;
}

Input counting(i64 size, int trailing) {
  Dims sizes = Dims::filled(trailing + 1, 1);
  sizes[0] = size;
  return Input::positions(sizes, Dims::filled(trailing + 1, 1));
}

double read_number(const Call& call, const Tensor& tensor) {
  const Tensor wide = densely(call.queue(), tensor, compute_type(tensor.dtype));
  u64 bits = 0;
  call.queue().download(&bits, wide.data, size_of(wide.dtype));
  raise_faults(call.queue().device());
  return wide.dtype == DType::float32   ? bit_cast<float>(static_cast<u32>(bits))
         : wide.dtype == DType::float64 ? bit_cast<double>(bits)
                                        : static_cast<double>(static_cast<i64>(bits));
}

std::pair<double, double> range_of(const Call& call, const Tensor& x) {
  const auto extreme = [&](Fold fold) {
    const Tensor found = temporary(call, compute_type(x.dtype), {});
    reduce(call.queue(), fold, found, x);
    return read_number(call, found);
  };
  return {extreme(Fold::minimum), extreme(Fold::maximum)};
}

void give_copy(Call& call, const Tensor& values, const Dims& sizes, ScalarType dtype) {
  const Tensor result = call.view(call.result(sizes, dtype));
  if (result.is_dense()) return copy(call.queue(), result.viewed(values.sizes), values);
  copy(call.queue(), result, reshaped(call, values, sizes));
}

Indices unchecked_indices(std::vector<Indices::Pick> picks) {
  return {std::move(picks), {}, at::globalContext().deterministicAlgorithms()};
}

Indices checked_indices(const Call& call, std::vector<Indices::Pick> picks) {
  Indices indices = unchecked_indices(std::move(picks));
  const bool raises_runtime_error = name_has(call, "::gather") || name_has(call, "::scatter") ||
                                    name_has(call, "unpool") || name_has(call, "margin");
  indices.complaint = {"index {value} is out of bounds for dimension {dim} with size {limit}",
                       call.schema().name().c_str(), !raises_runtime_error};
  return indices;
}

Tensor gathered(const Call& call, const Tensor& indexed, const Indices& indices) {
  Dims sizes = indexed.sizes;
  for (const Indices::Pick& pick : indices.picks) sizes[pick.dim] = 1;
  for (const Indices::Pick& pick : indices.picks) sizes = broadcast(sizes, pick.index.sizes);
  Tensor made = temporary(call, indexed.dtype, sizes);
  gather(call.queue(), made, indexed, indices);
  return made;
}

Reduced::Reduced(Call& call, const at::Tensor& x, bool empty_list_means_all)
    : call_(call), rank_(static_cast<int>(x.dim())) {
  const c10::IValue& dim = call["dim"];
  const at::DimVector dims = dim.isInt()    ? at::DimVector{dim.toInt()}
                             : dim.isNone() ? at::DimVector{}
                                            : dim.toDimVector();
  const bool all = dims.empty() && (dim.isNone() || empty_list_means_all);
  const bool keeps = call.flag("keepdim");
  chosen_ = at::dim_list_to_bitset(dims, rank_);
  if (dims.empty()) all ? chosen_.set() : chosen_.reset();
  for (int d = 0; d < rank_; ++d) {
    if (chosen_[d]) count_ *= x.size(d);
    if (!chosen_[d] || keeps) sizes_.push_back(chosen_[d] ? 1 : x.size(d));
  }
}

void Reduced::require_elements() const {
  TORCH_CHECK(count_ > 0 || call_.has("dim"), call_.schema().name(),
              ": Expected reduction dim to be specified for input.numel() == 0.");
  TORCH_CHECK_INDEX(count_ > 0, call_.schema().name(),
                    ": Expected reduction dim to have non-zero size.");
}

Tensor Reduced::result(ScalarType dtype, bool castable) const {
  return with_reduced_dims(
      call_.view(call_.has("dim") && !castable ? call_.result(sizes_, dtype)
                                               : call_.castable_result(sizes_, dtype)),
      rank_);
}

Tensor Reduced::complex_result(ScalarType dtype) const {
  return with_reduced_dims(call_.parts(call_.result(sizes_, dtype)), rank_ + 1);
}

Tensor Reduced::with_reduced_dims(Tensor result, int rank) const {
  for (int d = 0; result.rank() < rank; ++d) {
    if (chosen_[d]) result = result.with_unit(d);
  }
  return result;
}

}  // namespace smalt::shim
