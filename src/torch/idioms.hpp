// What the bodies of many operators share.
#pragma once

#include <bitset>

#include "call.hpp"
#include "tensor/choice.hpp"
#include "tensor/indexing.hpp"

namespace smalt::shim {

// Whether the operator's name has this in it.
inline bool name_has(const Call& call, std::string_view part) {
  return call.schema().name().find(part) != std::string::npos;
}

void require_floating(const Call& call, const at::Tensor& tensor);
void require_same_dtype(const Call& call, const at::Tensor& tensor, const at::Tensor& other);
// If this flag asks for one. The backward pass would be too late to say so.
void refuse_sparse_gradients(const Call& call, const char* flag, const at::Tensor& source);
// A fault with this text, unless every element of the two is within the bounds.
void require_within(const Call& call, const Tensor& one, const Input& other, const Input& low,
                    const Input& high, const char* text);
// raise_faults with PyTorch's types of error, for callers that are not the bodies of operators.
void raise_faults_of(Device device);

// These make temporaries.
Tensor temporary(const Call& call, DType dtype, const Dims& sizes);
Tensor filled(const Call& call, DType dtype, const Dims& sizes, const Input& value);
Tensor mapped(const Call& call, const Function& function, DType dtype, Inputs inputs);
template <class F, class... Arguments>
Tensor mapped(const Call& call, DType dtype, const Arguments&... arguments) {
  static_assert(sizeof...(Arguments) == kArity<F>);
  return mapped(call, kFunction<F>, dtype, std::array{Input(arguments)...});
}

// A view in another shape, of a copy if need be.
Tensor reshaped(const Call& call, const Tensor& tensor, const Dims& sizes);
inline Tensor as_vector(const Call& call, const Tensor& tensor) {
  return reshaped(call, tensor, {tensor.count()});
}
// Appends dimensions of size 1.
Tensor with_rank(Tensor tensor, int rank);
Tensor diagonal_of(Tensor matrix);
// The numbers from 0 up to `size`, with this many dimensions of size 1 after them.
Input counting(i64 size, int trailing = 0);
// The one element. Waits for the device.
double read_number(const Call& call, const Tensor& tensor);
// The least and the greatest element of a tensor that is not empty. Waits for the device.
std::pair<double, double> range_of(const Call& call, const Tensor& x);

// Makes a copy of `values` the next result, which has as many elements.
void give_copy(Call& call, const Tensor& values, const Dims& sizes, ScalarType dtype);

// A bad index among these raises what it does in PyTorch's operator.
Indices checked_indices(const Call& call, std::vector<Indices::Pick> picks);
// Among these it is skipped.
Indices unchecked_indices(std::vector<Indices::Pick> picks);
// What the indices pick, in the shape that they and the other dimensions broadcast to.
Tensor gathered(const Call& call, const Tensor& indexed, const Indices& indices);

// What "dim" and "keepdim" make of a tensor.
class Reduced {
 public:
  Reduced(Call& call, const at::Tensor& x, bool empty_list_means_all = true);

  i64 count() const { return count_; }
  void require_elements() const;
  // The call's next result, with the reduced dimensions kept.
  Tensor result(ScalarType dtype, bool castable = false) const;
  // The same of a complex type, whose parts are a last dimension.
  Tensor complex_result(ScalarType dtype) const;

 private:
  Tensor with_reduced_dims(Tensor result, int rank) const;

  Call& call_;
  int rank_;
  std::bitset<64> chosen_;
  Dims sizes_;
  i64 count_ = 1;
};

// Scales x down wherever its p-norm, of which there are `sizes`, is above `most`.
void limit_norms(const Call& call, const Tensor& result, const Tensor& x, const Dims& sizes,
                 double p, double most);
// `count` evenly spaced numbers from `first` to `last`, in the widest type that the device has.
Tensor evenly_spaced(const Call& call, double first, double last, i64 count);

}  // namespace smalt::shim
