#include "array.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <functional>
#include <numeric>

#include "bindings.hpp"
#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;
using AnyArray = nb::ndarray<nb::ro>;
using Extents = nb::typed<nb::tuple, i64, nb::ellipsis>;

constexpr int kDTypeCount = static_cast<int>(DType::boolean) + 1;

nb::dlpack::dtype to_dlpack(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = dtype == DType::bfloat16  ? Code::Bfloat
                    : dtype == DType::boolean ? Code::Bool
                    : dtype >= DType::uint8   ? Code::UInt
                    : dtype >= DType::int8    ? Code::Int
                                              : Code::Float;
  return {static_cast<u8>(code), static_cast<u8>(8 * size_of(dtype)), 1};
}

// nanobind's own conversion first copies a subclass of tuple, such as torch.Size.
std::vector<i64> to_vector(const Extents& extents) {
  std::vector<i64> values;
  values.reserve(extents.size());
  for (const nb::handle extent : extents) values.push_back(nb::cast<i64>(extent));
  return values;
}

std::optional<Queue> queue_of(const std::optional<Device>& device, std::uintptr_t stream) {
  return device ? std::optional(device->adopt_queue(stream)) : std::nullopt;
}

Array import_numpy(const AnyArray& source, bool writable) {
  const NeedsHost guard;
  return {.data = const_cast<void*>(source.data()),
          .dtype = require_dtype(source.dtype()),
          .shape = {source.shape_ptr(), source.shape_ptr() + source.ndim()},
          .strides = {source.stride_ptr(), source.stride_ptr() + source.ndim()},
          .writable = writable,
          .owner = borrowed(std::make_shared<AnyArray>(source))};
}

template <class Framework>
nb::ndarray<Framework> export_array(const Array& array, int device_type, int device_id) {
  const std::vector<std::size_t> shape(array.shape.begin(), array.shape.end());
  const nb::capsule owner(new std::shared_ptr<void>(array.owner), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  return {array.data,           shape.size(),           shape.data(), owner,
          array.strides.data(), to_dlpack(array.dtype), device_type,  device_id};
}

void copy_into(const Array& to, const Array& from) {
  if (to.shape != from.shape || to.dtype != from.dtype || !to.is_row_major() ||
      !from.is_row_major() || !to.writable || !(to.queue || from.queue)) {
    throw std::invalid_argument("a copy needs like row-major arrays, one of them on a device");
  }
  const i64 bytes = to.spanned_bytes();
  if (!from.queue) return to.queue->upload(to.data, from.data, bytes);
  if (!to.queue) return from.queue->download(to.data, from.data, bytes);
  check_device({{}, from.queue}, to.queue->device(), "the source");
  if (std::abs(static_cast<u8*>(to.data) - static_cast<u8*>(from.data)) < bytes) {
    const Array between = Array::empty(*to.queue, from.shape, from.dtype);
    copy_into(between, from);
    return copy_into(to, between);
  }
  {
    const QueueVisit visit(*from.queue, *to.queue);
    to.queue->copy(to.data, from.data, bytes);
  }
  hold_until_done(std::array{&to, &from});
}

void clear(const Array& array) {
  if (!array.queue || !array.is_row_major()) {
    throw std::invalid_argument("only a row-major array on a device can be cleared");
  }
  array.queue->fill(array.data, 0, array.spanned_bytes());
}

Array view_within(Array array, i64 offset, std::vector<i64> shape, std::vector<i64> strides) {
  array.data = static_cast<u8*>(array.data) + offset * size_of(array.dtype);
  array.shape = std::move(shape);
  array.strides = std::move(strides);
  return array;
}

}  // namespace

std::shared_ptr<void> share(nb::object owner) {
  return {owner.release().ptr(), [](void* object) { release(static_cast<PyObject*>(object)); }};
}

std::shared_ptr<void> borrowed(std::shared_ptr<void> owner) {
  if (Recorder* recorder = Recorder::current()) recorder->hold(owner);
  return owner;
}

std::optional<DType> from_dlpack(nb::dlpack::dtype type) {
  for (int index = 0; index < kDTypeCount; ++index) {
    if (to_dlpack(static_cast<DType>(index)) == type) return static_cast<DType>(index);
  }
  return std::nullopt;
}

DType require_dtype(nb::dlpack::dtype type) {
  if (const std::optional<DType> dtype = from_dlpack(type)) return *dtype;
  throw TypeError(concat("arrays of DLPack type ", int{type.code}, " with ", int{type.bits},
                         " bits are not supported; convert to float32"));
}

std::vector<i64> row_major_strides(const std::vector<i64>& shape) {
  std::vector<i64> strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), i64{1}, std::multiplies{});
  return strides;
}

DType parse_dtype(std::string_view name) {
  for (int index = 0; index < kDTypeCount; ++index) {
    if (name_of(static_cast<DType>(index)) == name) return static_cast<DType>(index);
  }
  throw TypeError(concat("arrays of dtype ", name, " are not supported; convert to float32"));
}

Array Array::empty(const Queue& queue, std::vector<i64> shape, DType dtype) {
  Array array{.dtype = dtype, .shape = std::move(shape), .queue = queue, .owner_is_foreign = false};
  array.strides = row_major_strides(array.shape);
  const auto buffer = std::make_shared<Buffer<u8>>(queue, array.size() * size_of(dtype));
  array.data = buffer->data();
  array.owner = buffer;
  return array;
}

i64 Array::size() const {
  return std::accumulate(shape.begin(), shape.end(), i64{1}, std::multiplies{});
}

i64 Array::byte_offset_of(i64 index) const {
  i64 offset = 0;
  for (std::size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    offset += index % shape[axis] * strides[axis];
  }
  return offset * size_of(dtype);
}

i64 Array::spanned_bytes() const {
  return size() == 0 ? 0 : byte_offset_of(size() - 1) + size_of(dtype);
}

bool Array::is_row_major() const {
  i64 expected = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] > 1 && strides[axis] != expected) return size() == 0;
  }
  return true;
}

ArrayRef Array::matrix(std::string_view what) const {
  if (shape.size() != 2) {
    throw std::invalid_argument(concat(what, " has shape ", tuple_text(shape),
                                       "; it must have two dimensions, (rows, columns)"));
  }
  return {{data, shape[0], shape[1], shape[0] > 1 ? strides[0] : shape[1],
           shape[1] > 1 ? strides[1] : 1, dtype},
          queue};
}

ArrayRef Array::column(std::string_view what) const {
  if (shape.size() != 1) {
    throw std::invalid_argument(
        concat(what, " has shape ", tuple_text(shape), "; it must have one dimension"));
  }
  return {{data, shape[0], 1, shape[0] > 1 ? strides[0] : 1, 1, dtype}, queue};
}

void hold_until_done(std::span<const Array* const> arrays) {
  // An event costs about as much as a launch, so the arrays share one.
  const auto owners = std::make_shared<std::vector<std::shared_ptr<void>>>();
  const Queue* queue = nullptr;
  for (const Array* array : arrays) {
    if (!array->queue || !array->owner_is_foreign) continue;
    if (array->synchronous) {
      Recorder::repeat(*array->queue, &Queue::synchronize);
    } else {
      owners->push_back(array->owner);
      queue = &*array->queue;
    }
  }
  if (queue != nullptr) queue->keep_alive(owners);
}

void bind_arrays(nb::module_& module) {
  nb::class_<Array>(module, "Array")
      .def_static("from_numpy", import_numpy, "source"_a.noconvert(), "writable"_a,
                  nb::sig("def from_numpy(source: object, writable: bool) -> Array"))
      .def_static(
          "from_pointer",
          [](std::uintptr_t address, std::string_view dtype, const Extents& shape,
             const Extents& strides, const std::optional<Device>& device, std::uintptr_t stream,
             nb::object owner, bool writable, bool synchronous) {
            return Array{.data = reinterpret_cast<void*>(address),
                         .dtype = parse_dtype(dtype),
                         .shape = to_vector(shape),
                         .strides = to_vector(strides),
                         .queue = queue_of(device, stream),
                         .writable = writable,
                         .owner = borrowed(share(std::move(owner))),
                         .synchronous = synchronous};
          },
          "address"_a, "dtype"_a, "shape"_a, "strides"_a, "device"_a.none(), "stream"_a, "owner"_a,
          "writable"_a = true, "synchronous"_a = false)
      .def_static(
          "empty",
          [](const Device& device, std::vector<i64> shape, std::string_view dtype) {
            return Array::empty(device.queue(), std::move(shape), parse_dtype(dtype));
          },
          "device"_a, "shape"_a, "dtype"_a, ReleaseGil())
      .def_ro("shape", &Array::shape)
      .def_ro("strides", &Array::strides)
      .def_prop_ro("is_row_major", &Array::is_row_major)
      .def("view", view_within, "offset"_a, "shape"_a, "strides"_a)
      .def("clear",
           [](const Array& array) {
             const Array joined = joining_capture(array);
             const WithoutGil released;
             clear(joined);
           })
      .def_ro("writable", &Array::writable)
      .def_prop_ro("dtype", [](const Array& array) { return name_of(array.dtype); })
      .def_prop_ro("device",
                   [](const Array& array) {
                     return array.queue ? std::optional(array.queue->device()) : std::nullopt;
                   })
      .def(
          "viewed_as",
          [](Array array, std::string_view name) {
            const DType dtype = parse_dtype(name);
            if (size_of(dtype) != size_of(array.dtype)) {
              throw TypeError(concat(array.dtype, " cannot be viewed as ", dtype));
            }
            array.dtype = dtype;
            return array;
          },
          "dtype"_a)
      .def(
          "copy_from",
          [](const Array& array, const Array& source) {
            const Array to = joining_capture(array);
            const Array from = joining_capture(source);
            const WithoutGil released;
            copy_into(to, from);
          },
          "source"_a)
      .def("to_dlpack", export_array<nb::array_api>, "device_type"_a, "device_id"_a,
           nb::sig("def to_dlpack(self, device_type: int, device_id: int) -> object"));
}

}  // namespace smalt::python
