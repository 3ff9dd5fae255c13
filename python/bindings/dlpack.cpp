// Takes over a DLPack capsule. nanobind's import does not say whether an array may be written, and
// its owner cannot be released from a thread of ours while the interpreter exits.
#include <nanobind/stl/optional.h>

#include <cstring>

#include "array.hpp"
#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

// DLPack's own layouts and names.
struct DLManagedTensor {
  nb::dlpack::dltensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(DLManagedTensor*);
};

struct DLManagedTensorVersioned {
  u32 major;
  u32 minor;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  u64 flags;
  nb::dlpack::dltensor dl_tensor;
};

constexpr u64 kReadOnly = 1;
constexpr u64 kIsCopied = 2;

template <class Managed>
Array take_over(const nb::capsule& capsule, const char* used_name) {
  auto* const managed = static_cast<Managed*>(capsule.data());
  const nb::dlpack::dltensor& tensor = managed->dl_tensor;
  Array array{.data = static_cast<u8*>(tensor.data) + tensor.byte_offset,
              .dtype = require_dtype(tensor.dtype),
              .shape = {tensor.shape, tensor.shape + tensor.ndim}};
  array.strides = tensor.strides == nullptr
                      ? row_major_strides(array.shape)
                      : std::vector<i64>(tensor.strides, tensor.strides + tensor.ndim);
  array.owner = borrowed(share(nb::capsule(managed, [](void* held) noexcept {
    auto* const owned = static_cast<Managed*>(held);
    if (owned->deleter != nullptr) owned->deleter(owned);
  })));
  PyCapsule_SetName(capsule.ptr(), used_name);
  return array;
}

// Kernels take no negative strides. The copy is on the host, and is read-only since writes to it
// would be lost.
Array packed_copy(const Array& array) {
  const i64 item = size_of(array.dtype);
  i64 lowest = 0;
  i64 highest = 0;
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    (array.strides[axis] < 0 ? lowest : highest) += array.strides[axis] * (array.shape[axis] - 1);
  }
  const u8* origin = static_cast<const u8*>(array.data);
  std::vector<u8> downloaded(array.queue ? (highest - lowest + 1) * item : 0);
  if (array.queue) {
    array.queue->download(downloaded.data(), origin + lowest * item, std::ssize(downloaded));
    origin = downloaded.data() - lowest * item;
  }
  const auto packed = std::make_shared<std::vector<u8>>(array.size() * item);
  for (i64 index = 0; index < array.size(); ++index) {
    std::memcpy(packed->data() + index * item, origin + array.byte_offset_of(index), item);
  }
  return {.data = packed->data(),
          .dtype = array.dtype,
          .shape = array.shape,
          .strides = row_major_strides(array.shape),
          .writable = false,
          .owner = packed};
}

// Before version 1 a capsule cannot say whether it may be written, so `writable` does.
Array from_capsule(const nb::capsule& capsule, bool writable, const std::optional<Device>& device) {
  const std::string_view name = capsule.name() == nullptr ? "" : capsule.name();
  Array array;
  if (name == "dltensor_versioned") {
    const auto& header = *static_cast<const DLManagedTensorVersioned*>(capsule.data());
    if (header.major != 1) {
      throw TypeError(concat("DLPack ", header.major, " is not supported; give a NumPy array"));
    }
    array = take_over<DLManagedTensorVersioned>(capsule, "used_dltensor_versioned");
    array.writable = (header.flags & (kReadOnly | kIsCopied)) == 0;
  } else if (name == "dltensor") {
    array = take_over<DLManagedTensor>(capsule, "used_dltensor");
    array.writable = writable;
  } else {
    throw TypeError(concat("__dlpack__ gave a capsule named '", name, "'; give a NumPy array"));
  }
  if (device) array.queue = device->queue();
  bool reversed = false;
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    if (array.shape[axis] == 1 || array.size() == 0) array.strides[axis] = 0;
    reversed |= array.strides[axis] < 0;
  }
  if (!reversed) return array;
  Recorder::refuse("a reversed array must first be copied; give a copy");
  const WithoutGil released;
  return packed_copy(array);
}

const Bindings kDlpackBindings([](nb::module_& module) {
  module.def("borrow_capsule", from_capsule, "capsule"_a, "writable"_a, "device"_a.none(),
             nb::sig("def borrow_capsule(capsule: object, writable: bool, "
                     "device: Device | None) -> Array"));
});

}  // namespace
}  // namespace smalt::python
