// Seeing the tensors in an optimizer's lists as vectors.
#pragma once

#include "call.hpp"
#include "smalt/graph.hpp"

namespace smalt::shim {

inline bool is_vector_on(c10::Device device, const at::Tensor& tensor) {
  return tensor.device() == device && tensor.is_floating_point() &&
         tensor.layout() == at::kStrided && !tensor.is_neg() &&
         tensor.is_non_overlapping_and_dense();
}

// Whether the two are vectors of one type whose elements correspond.
inline bool lies_like(const at::Tensor& tensor, const at::Tensor& first) {
  return is_vector_on(first.device(), tensor) && tensor.dtype() == first.dtype() &&
         tensor.sizes() == first.sizes() &&
         ((tensor.is_contiguous() && first.is_contiguous()) || tensor.strides() == first.strides());
}

inline bool is_number_for(const at::Tensor& tensor, const at::Tensor& first) {
  return is_vector_on(first.device(), tensor) && tensor.dtype() == first.dtype() &&
         tensor.dim() == 0 && !tensor.is_alias_of(first);
}

inline void* address_of(const at::Tensor& tensor) {
  if (Recorder* recorder = Recorder::current()) recorder->hold_buffer(tensor.const_data_ptr());
  return const_cast<void*>(tensor.const_data_ptr());
}

// At first each operand is the number.
inline Vectors vectors_like(const at::Tensor& tensor, double number) {
  Vectors vectors{dtype_for(tensor.scalar_type()).value_or(DType::float32), tensor.numel()};
  vectors.operands.fill({.number = number});
  return vectors;
}

}  // namespace smalt::shim
