// What the operators share: turning tensors into a Walk, and launching kernels of the right type.
#pragma once

#include "tensor/operators.hpp"

namespace smalt::tensor {

// Calls `body` with a value of the type, which is one that compute_type() gives.
template <class Body>
void with_compute_type(DType type, const Body& body) {
  if (type == DType::float32) return body(float{});
  if (type == DType::float64) return body(double{});
  body(i64{});
}

// Throws if the device cannot compute in `type`.
void require_type(const Queue& queue, DType type);

// Whether a group is one CPU thread. Launches use this only to choose their shape.
inline bool is_serial(const DeviceInfo& device) {
  return !device.finds_races && device.max_group_size == 1;
}
inline bool is_serial(const Queue& queue) { return is_serial(queue.device().info()); }

template <class Kernel>
void launch_items(const Queue& queue, const Kernel& kernel, i64 count, i64 cost) {
  queue.launch(kernel, shape_for_items(queue.device().info(), count, std::max<i64>(cost, 1)));
}

// The dimensions of a walk, the one with the smallest strides first, with adjacent ones merged.
class Axes {
 public:
  // `marked` has a bit for each dimension of `shape`; marked and unmarked ones never merge.
  Axes(const Dims& shape, const Tensor& result, Inputs inputs, u32 marked = 0);

  bool fits_kernel() const { return count_ < kMaxRank; }
  bool starts_marked() const { return count_ > 0 && axes_[0].marked; }
  i64 first_size() const { return count_ > 0 ? axes_[0].size : 1; }
  i64 elements(bool marked) const;

  // Constants take the type of the computation.
  Walk walk(DType type, bool marked_are_near = false) const;

 private:
  struct Axis {
    i64 size;
    bool marked;
    std::array<i64, kOperands> strides;
  };

  bool is_faster(const Axis& one, const Axis& other) const;
  bool continues(const Axis& inner, const Axis& outer) const;

  Dims shape_;
  const Tensor& result_;
  Inputs inputs_;
  std::array<Axis, Dims::kCapacity> axes_;
  int count_ = 0;
};

// A dense tensor of a given type through which a result is written.
class Staged {
 public:
  Staged(const Queue& queue, const Tensor& result, DType dtype)
      : queue_(queue),
        result_(result),
        dense_(result.is_dense() && result.dtype == dtype
                   ? result
                   : Tensor::empty(queue, dtype, result.sizes)) {}

  const Tensor& operator*() const { return dense_; }
  const Tensor* operator->() const { return &dense_; }
  void finish() const {
    if (dense_.data != result_.data) copy(queue_, result_, dense_);
  }

 private:
  const Queue& queue_;
  Tensor result_;
  Tensor dense_;
};

// Throws unless the shapes are equal.
void require_shape(const Dims& given, const Dims& expected, std::string_view what);

}  // namespace smalt::tensor
