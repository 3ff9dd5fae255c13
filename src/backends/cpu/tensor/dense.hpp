// Runs of a dense tensor in the type of a computation. Where it has that type, nothing is copied.
#pragma once

#include "tensor/tensor.hpp"

namespace smalt::cpu {

template <class T>
class Dense {
 public:
  static constexpr int kRun = 4 * tensor::kSerialRun;
  using Buffer = T[kRun];

  Dense() = default;
  // The tensor's type is T, or a 16-bit float if T is float.
  explicit Dense(const tensor::Tensor& tensor) : data_(tensor.data), dtype_(tensor.dtype) {}

  bool exists() const { return data_ != nullptr; }

  SMALT_INLINE const T* read(i64 at, int count, Buffer& buffer) const {
    if (is_own()) return static_cast<const T*>(data_) + at;
    convert<true>(at, count, buffer);
    return buffer;
  }

  // Calls fill(run), which writes the elements.
  template <class Fill>
  SMALT_INLINE void write(i64 at, int count, Buffer& buffer, const Fill& fill) const {
    fill(is_own() ? static_cast<T*>(data_) + at : buffer);
    if (!is_own()) convert<false>(at, count, buffer);
  }

 private:
  bool is_own() const { return is_same<T, double> || dtype_ == DType::float32; }

  template <bool Loads>
  __attribute__((noinline)) void convert(i64 at, int count, Buffer& buffer) const {
    constexpr tensor::DTypes kNarrow = tensor::only(DType::float16) | tensor::only(DType::bfloat16);
    const tensor::Operand operand{data_, at + count, 0, {1}};
    const tensor::Format format{dtype_, tensor::Source::memory, tensor::Access::adjacent};
    if constexpr (Loads) {
      tensor::load_run<kNarrow>(operand, format, at, count, buffer);
    } else {
      tensor::store_run<kNarrow>(operand, format, at, count, buffer);
    }
  }

  void* data_ = nullptr;
  DType dtype_ = DType::float32;
};

// Calls body(first, count) for the runs that make up `length` elements.
template <class Body>
SMALT_INLINE void for_dense_runs(i64 length, const Body& body) {
  constexpr i64 kRun = Dense<float>::kRun;
  for (i64 first = 0; first < length; first += kRun) {
    body(first, static_cast<int>(min(length - first, kRun)));
  }
}

}  // namespace smalt::cpu
