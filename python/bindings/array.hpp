// Any Python array, reduced to what the core needs.
#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "bindings.hpp"
#include "smalt/array.hpp"

namespace smalt::python {

struct Array {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::vector<i64> shape;
  std::vector<i64> strides;    // In elements.
  std::optional<Queue> queue;  // Absent on the host.
  bool writable = true;
  std::shared_ptr<void> owner;  // May be released without the GIL.
  bool owner_is_foreign = true;
  bool synchronous = false;  // Its library does not order its own work on `queue`.

  // Uninitialised and row-major, in the device's memory.
  static Array empty(const Queue& queue, std::vector<i64> shape, DType dtype);

  i64 size() const;
  bool is_row_major() const;
  // Of the element with this number in row-major order.
  i64 byte_offset_of(i64 index) const;
  // From the first element to the end of the last.
  i64 spanned_bytes() const;

  // Throws unless the array has two dimensions; `what` names it.
  ArrayRef matrix(std::string_view what) const;
  // The same for one dimension, as a single column.
  ArrayRef column(std::string_view what) const;
};

// Call once every array's queue follows the work, so that no library can touch one too early.
void hold_until_done(std::span<const Array* const> arrays);

// Of another library's array, when it is borrowed. A graph that is being recorded keeps it.
std::shared_ptr<void> borrowed(std::shared_ptr<void> owner);

// The stream that PyTorch is capturing in a CUDA graph on this thread, if any. These need the GIL.
std::optional<Queue> captured_by_pytorch();
std::optional<Queue> captured_by_pytorch(Device device);
// Throws if there is one. `reason` completes "this cannot be captured, because".
void refuse_if_pytorch_captures(std::string_view reason);
// A guard for calls that would use a stream of their own, and so pass the capture by.
struct NeedsHost {
  NeedsHost() {
    refuse_if_pytorch_captures(
        "it needs the host; keep arrays on the GPU, and read results after a replay");
  }
};
// One of Smalt's own arrays, on that stream if there is one.
Array joining_capture(Array array);

// A reference that may be dropped without the GIL.
std::shared_ptr<void> share(nb::object owner);

// Absent if Smalt has no such type.
std::optional<DType> from_dlpack(nb::dlpack::dtype type);
// The same, but throws TypeError.
DType require_dtype(nb::dlpack::dtype type);

std::vector<i64> row_major_strides(const std::vector<i64>& shape);

// Throws TypeError unless `name` is one of NumPy's real dtypes or "bfloat16".
DType parse_dtype(std::string_view name);

}  // namespace smalt::python
