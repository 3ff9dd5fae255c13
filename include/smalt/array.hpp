// Callers' arrays, on the host or on a device.
#pragma once

#include <optional>

#include "smalt/buffer.hpp"

namespace smalt {

// A matrix that the caller owns. One on a device comes with the queue that orders its use.
struct ArrayRef {
  Matrix matrix;
  std::optional<Queue> queue;

  template <class T>
  static ArrayRef host(T* values, i64 rows, i64 columns) {
    return {Matrix::row_major(values, rows, columns), std::nullopt};
  }
  template <class T>
  static ArrayRef device(const Queue& queue, T* values, i64 rows, i64 columns) {
    return {Matrix::row_major(values, rows, columns), queue};
  }
};

// Throws if the array lives on another device; `what` names it in the message.
SMALT_API void check_device(const ArrayRef& array, Device device, std::string_view what);

// An array as kernels on `queue` can use it: in place where the device can reach it, else through
// a row-major copy. It must pass check_device.
class SMALT_API StagedArray {
 public:
  static StagedArray input(const Queue& queue, const ArrayRef& array, std::string_view what);
  static StagedArray output(const Queue& queue, const ArrayRef& array, std::string_view what);

  const Matrix& matrix() const { return matrix_; }
  // Brings an output's copy back to the host, if there is one.
  void finish() const;

 private:
  StagedArray(Queue queue, const ArrayRef& array, std::string_view what);

  Queue queue_;
  Matrix original_;
  Matrix matrix_;
  Buffer<u8> copy_;
};

}  // namespace smalt
