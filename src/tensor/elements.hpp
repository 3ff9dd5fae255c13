// Handing tensors to kernels that take Elements.
#pragma once

#include "kernels/tensor/lanes.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {

// The type in which such a kernel can reach elements of `dtype`.
inline DType reachable_type(const Queue& queue, DType dtype) {
  require_type(queue, dtype);
  return is_floating(dtype) && !is_serial(queue) ? dtype : compute_type(dtype);
}

template <class T>
Elements<T> elements_of(const Tensor& dense) {
  return {dense.data, dense.count(), dense.dtype};
}

// Calls `body` with the float or double that `dtype` is computed in.
template <class Body>
void with_floating_type(DType dtype, const Body& body) {
  if (!is_floating(dtype)) throw TypeError(concat("expected floating-point values, not ", dtype));
  dtype == DType::float64 ? body(double{}) : body(float{});
}

}  // namespace smalt::tensor
