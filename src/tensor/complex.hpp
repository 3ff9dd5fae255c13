// Complex arithmetic and Fourier transforms. A complex tensor is a float32 or float64 one with a
// further, last dimension of the real and the imaginary part, which are adjacent.
#pragma once

#include <complex>

#include "kernels/tensor/complex_map.hpp"
#include "kernels/tensor/fourier.hpp"
#include "tensor/operators.hpp"

namespace smalt::tensor {

// The tensor has the result's sizes, and holds the real parts; or it has no data.
struct ComplexOperand {
  Tensor tensor;
  bool is_complex = false;
  std::complex<double> constant;
};

// Dimensions go from the innermost outwards, and strides are not negative.
SMALT_API void map_complex(const Queue& queue, ComplexFunction function,
                           const ComplexOperand& result, std::span<const ComplexOperand> inputs,
                           std::complex<double> factor);

// result = left * right, over [batch, rows, columns, 2]. The result is dense.
SMALT_API void multiply_complex(const Queue& queue, const Tensor& result, const Tensor& left,
                                const Tensor& right, bool allows_tf32);

// Between dense tensors of [batch, lengths...], each complex unless `kind` says that it is real.
// Half a spectrum is short in its last length. A transform to real values has only one length.
struct FourierTransform {
  Tensor input;
  Tensor output;
  Dims lengths;
  FourierKind kind;
  bool inverse;
  double scale;
};
SMALT_API void transform(const Queue& queue, const FourierTransform& task);

// Calls `body` with a value of the type. Throws unless the device computes in it, and it is real.
SMALT_API void require_real_type(const Queue& queue, DType dtype);
template <class Body>
void with_real_type(const Queue& queue, DType dtype, const Body& body) {
  require_real_type(queue, dtype);
  dtype == DType::float32 ? body(float{}) : body(double{});
}

// All the memory between a tensor's first element and its last. Strides are not negative.
template <class T>
View<T> extent_of(const Tensor& tensor, i64 beyond = 0) {
  i64 last = beyond;
  for (int d = 0; d < tensor.rank(); ++d) last += (tensor.sizes[d] - 1) * tensor.strides[d];
  return {static_cast<T*>(tensor.data), last + 1};
}

}  // namespace smalt::tensor
