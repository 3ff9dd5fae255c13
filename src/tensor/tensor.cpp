#include "tensor/tensor.hpp"

#include <limits>

namespace smalt::tensor {

Dims Dims::filled(int count, i64 value) {
  Dims dims;
  while (dims.size() < count) dims.push_back(value);
  return dims;
}

void Dims::refuse_more() {
  throw std::invalid_argument(
      concat("a tensor may have ", kCapacity, " dimensions; reshape this one to fewer"));
}

void Dims::insert(int d, i64 value) {
  if (size_ == kCapacity) refuse_more();
  for (int later = size_++; later > d; --later) values_[later] = values_[later - 1];
  values_[d] = value;
}

void Dims::erase(int d) {
  for (--size_; d < size_; ++d) values_[d] = values_[d + 1];
}

// Saturates, so that an absurd shape fails to allocate.
i64 Dims::product(int first, int last) const {
  i64 total = 1;
  for (int d = first; d < std::min(last, size_); ++d) {
    if (__builtin_mul_overflow(total, values_[d], &total)) total = std::numeric_limits<i64>::max();
  }
  return total;
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int d = 0; d < dims.size(); ++d) out << (d > 0 ? ", " : "") << dims[d];
  return out << ']';
}

Dims broadcast(const Dims& one, const Dims& other) {
  if (one.size() < other.size()) return broadcast(other, one);
  Dims shape = one;
  for (int d = 0, at = one.size() - other.size(); d < other.size(); ++d, ++at) {
    if (shape[at] == 1) shape[at] = other[d];
    if (other[d] != 1 && other[d] != shape[at]) {
      throw std::invalid_argument(concat("shapes ", one, " and ", other, " do not broadcast"));
    }
  }
  return shape;
}

Tensor Tensor::dense(void* data, DType dtype, const Dims& sizes) {
  Dims strides = sizes;
  for (int d = 0; d < sizes.size(); ++d) strides[d] = sizes.product(d + 1);
  return {data, dtype, sizes, strides};
}

Tensor Tensor::empty(const Queue& queue, DType dtype, const Dims& sizes) {
  const auto block =
      std::make_shared<detail::Block>(detail::allocate(queue, sizes.product(), size_of(dtype)));
  Tensor tensor = dense(block->get(), dtype, sizes);
  tensor.owner = block;
  return tensor;
}

bool Tensor::is_dense() const {
  i64 expected = 1;
  for (int d = rank() - 1; d >= 0; expected *= sizes[d--]) {
    if (sizes[d] != 1 && strides[d] != expected) return count() == 0;
  }
  return true;
}

Tensor Tensor::narrowed(int dim, i64 first, i64 length) const {
  Tensor part = *this;
  if (data != nullptr) part.data = static_cast<u8*>(data) + first * strides[dim] * size_of(dtype);
  part.sizes[dim] = length;
  return part;
}

Tensor Tensor::selected(int dim, i64 index) const {
  Tensor part = narrowed(dim, index, 1);
  part.sizes.erase(dim);
  part.strides.erase(dim);
  return part;
}

Tensor Tensor::transposed(int one, int other) const {
  Tensor turned = *this;
  std::swap(turned.sizes[one], turned.sizes[other]);
  std::swap(turned.strides[one], turned.strides[other]);
  return turned;
}

Tensor Tensor::flipped(int dim) const {
  Tensor turned = narrowed(dim, std::max<i64>(sizes[dim] - 1, 0), sizes[dim]);
  turned.strides[dim] *= -1;
  return turned;
}

Tensor Tensor::with_unit(int dim) const {
  Tensor larger = *this;
  larger.sizes.insert(dim, 1);
  larger.strides.insert(dim, 0);
  return larger;
}

Tensor Tensor::expanded(const Dims& shape) const {
  if (broadcast(shape, sizes) != shape) {
    throw std::invalid_argument(concat("shape ", sizes, " does not broadcast to ", shape));
  }
  Tensor larger = *this;
  while (larger.rank() < shape.size()) larger = larger.with_unit(0);
  for (int d = 0; d < shape.size(); ++d) {
    if (larger.sizes[d] == 1) larger.strides[d] = 0;
  }
  larger.sizes = shape;
  return larger;
}

Tensor Tensor::viewed(const Dims& shape) const {
  if (!is_dense() || shape.product() != count()) {
    throw std::invalid_argument(concat("a tensor of shape ", sizes, " cannot be seen as ", shape));
  }
  Tensor view = dense(data, dtype, shape);
  view.owner = owner;
  return view;
}

}  // namespace smalt::tensor
