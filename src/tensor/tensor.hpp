// Strided tensors in device memory, and what operators take as inputs.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <memory>
#include <span>

#include "kernels/tensor/fold.hpp"
#include "kernels/tensor/function_list.hpp"
#include "smalt/buffer.hpp"
#include "smalt/error.hpp"

namespace smalt::tensor {

// Sizes or strides, without an allocation.
class SMALT_API Dims {
 public:
  static constexpr int kCapacity = 16;

  Dims() = default;
  explicit Dims(std::span<const i64> values) : size_(static_cast<int>(values.size())) {
    if (values.size() > kCapacity) refuse_more();
    for (int d = 0; d < size_; ++d) values_[d] = values[d];
  }
  Dims(std::initializer_list<i64> values) : Dims(std::span(values)) {}
  static Dims filled(int count, i64 value);

  int size() const { return size_; }
  const i64* begin() const { return values_.data(); }
  const i64* end() const { return begin() + size_; }
  i64& operator[](int d) { return values_[d]; }
  i64 operator[](int d) const { return values_[d]; }
  bool operator==(const Dims& other) const { return std::ranges::equal(*this, other); }

  void push_back(i64 value) { insert(size_, value); }
  void insert(int d, i64 value);
  void erase(int d);
  i64 product(int first = 0, int last = kCapacity) const;

 private:
  [[noreturn]] static void refuse_more();

  std::array<i64, kCapacity> values_{};
  int size_ = 0;
};

SMALT_API std::ostream& operator<<(std::ostream& out, const Dims& dims);

// The shape that both broadcast to. Throws if there is none.
SMALT_API Dims broadcast(const Dims& one, const Dims& other);

// Strides count elements, and may be negative. Dimensions are never negative, nor checked.
struct SMALT_API Tensor {
  void* data = nullptr;
  DType dtype = DType::float32;
  Dims sizes;
  Dims strides;
  std::shared_ptr<void> owner;  // Of a temporary.

  static Tensor dense(void* data, DType dtype, const Dims& sizes);
  static Tensor empty(const Queue& queue, DType dtype, const Dims& sizes);

  int rank() const { return sizes.size(); }
  i64 count() const { return sizes.product(); }
  bool is_dense() const;

  Tensor narrowed(int dim, i64 first, i64 length) const;
  Tensor selected(int dim, i64 index) const;
  Tensor transposed(int one, int other) const;
  Tensor flipped(int dim) const;
  Tensor with_unit(int dim) const;  // Inserts a dimension of size 1.
  Tensor expanded(const Dims& shape) const;
  Tensor viewed(const Dims& shape) const;  // Of a dense tensor.

  // The elements of a dense tensor.
  template <class T>
  View<T> view() const {
    return {static_cast<T*>(data), count()};
  }
};

// A tensor, a number, or a tensor of offsets that takes no memory.
struct Input {
  // NOLINTBEGIN(google-explicit-constructor): operators take any of these.
  Input(Tensor values) : tensor(std::move(values)) {}
  Input(double number) : source(Source::constant), real(number) { tensor.dtype = DType::float64; }
  template <std::integral Integer>
  Input(Integer number) : source(Source::constant), real(number), integer(number) {
    tensor.dtype = DType::int64;
  }
  // NOLINTEND(google-explicit-constructor)

  static Input positions(const Dims& sizes, const Dims& strides) {
    Input input(Tensor{nullptr, DType::int64, sizes, strides});
    input.source = Source::position;
    return input;
  }

  Tensor tensor;
  Source source = Source::memory;
  double real = 0;
  i64 integer = 0;
};

// One of the functions of kernels/tensor/functions.hpp.
struct Function {
  int number;
  int arity;
  Domain domain;
  const char* name;
};
template <class F>
inline constexpr Function kFunction{AllFunctions::number_of<F>(), kArity<F>, F::kDomain, F::kName};

constexpr bool is_floating(DType dtype) { return dtype <= DType::float64; }

// How a kernel's source spells it.
constexpr const char* element_source(DType dtype) {
  constexpr std::array kNames{"Half", "BFloat16", "float", "double", "i8",  "i16", "i32",
                              "i64",  "u8",       "u16",   "u32",    "u64", "bool"};
  return kNames.at(static_cast<int>(dtype));
}

// The type that values of `dtype` are computed in.
constexpr DType compute_type(DType dtype) {
  return dtype == DType::float64 ? dtype : is_floating(dtype) ? DType::float32 : DType::int64;
}

}  // namespace smalt::tensor
