// Borrows a PyTorch tensor through DLPack's C exchange table, which takes a fraction of the time
// that reading its attributes from Python does.
#include "exchange.hpp"

#include <array>
#include <map>

#include "smalt/error.hpp"

namespace smalt::python {
namespace {

// The layout of DLPackExchangeAPI, version 1. Its functions return zero, or set a Python error.
struct ExchangeTable {
  u32 major_version;
  u32 minor_version;
  const void* older_table;
  std::array<const void*, 3> owning_conversions;
  int (*describe)(void* object, nb::dlpack::dltensor* description);
  int (*current_stream)(i32 device_type, i32 device_id, void** stream);
};

const ExchangeTable* table_in(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table =
      static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return table->major_version == 1 && table->describe != nullptr ? table : nullptr;
}

// Null for a subclass other than Parameter, since the table would bypass whatever it overrides.
const ExchangeTable* table_of(nb::handle object) {
  // The GIL guards these. An initialiser that ran Python could deadlock with it.
  static constinit struct {
    PyObject* tensor;
    PyObject* parameter;
    const ExchangeTable* table;
  } plain{};
  if (plain.tensor == nullptr) {
    const nb::module_ torch = nb::module_::import_("torch");
    const nb::object tensor = torch.attr("Tensor");
    plain = {tensor.ptr(), torch.attr("nn").attr("Parameter").ptr(), table_in(tensor)};
  }
  const PyObject* type = object.type().ptr();
  return type == plain.tensor || type == plain.parameter ? plain.table : nullptr;
}

Device cuda_device(int index) {
  static auto& known = *new std::map<int, Device>;  // The GIL guards it.
  if (!known.contains(index)) known.emplace(index, Device(concat("cuda:", index)));
  return known.at(index);
}

// DLPack has no word for a lazy negation, and PyTorch's export drops it.
bool is_negated(nb::handle tensor) {
  static const nb::handle kName = PyUnicode_InternFromString("is_neg");
  return nb::cast<bool>(tensor.attr(kName)());
}

// Absent for all but dense tensors with memory of their own, on the host or on CUDA.
std::optional<Array> exchange(nb::handle object) {
  const ExchangeTable* table = table_of(object);
  if (table == nullptr || is_negated(object)) return std::nullopt;
  nb::dlpack::dltensor tensor;
  void* stream = nullptr;
  const auto on_cuda = [&] { return tensor.device.device_type == nb::device::cuda::value; };
  if (table->describe(object.ptr(), &tensor) != 0 ||
      (on_cuda() &&
       table->current_stream(tensor.device.device_type, tensor.device.device_id, &stream) != 0)) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = from_dlpack(tensor.dtype);
  if (!dtype || tensor.data == nullptr ||
      !(on_cuda() || tensor.device.device_type == nb::device::cpu::value)) {
    return std::nullopt;
  }
  Array array{.data = static_cast<u8*>(tensor.data) + tensor.byte_offset,
              .dtype = *dtype,
              .shape = {tensor.shape, tensor.shape + tensor.ndim},
              .strides = {tensor.strides, tensor.strides + tensor.ndim},
              .owner = borrowed(share(nb::borrow(object)))};
  if (on_cuda()) {
    array.queue =
        cuda_device(tensor.device.device_id).adopt_queue(reinterpret_cast<std::uintptr_t>(stream));
  }
  return array;
}

// Joins all dimensions but the last, if their strides allow it.
bool fold_rows(Array& array) {
  if (array.shape.size() <= 2) return true;
  i64 rows = 1;
  i64 stride = 0;
  for (std::size_t axis = array.shape.size() - 1; axis-- > 0; rows *= array.shape[axis]) {
    if (rows == 1) stride = array.strides[axis];
    if (array.shape[axis] > 1 && array.strides[axis] != rows * stride) return false;
  }
  array.shape = {rows, array.shape.back()};
  array.strides = {stride, array.strides.back()};
  return true;
}

using Borrow = nb::typed<nb::callable, Array(nb::object, nb::str)>;

// `otherwise` is the slow way, which knows more devices and words the errors.
nb::typed<nb::object, Array> borrow_tensor(const Borrow& otherwise, const nb::object& tensor,
                                           const nb::str& what) {
  std::optional<Array> array = exchange(tensor);
  if (!array) return otherwise(tensor, what);
  if (!array->queue) const NeedsHost guard;
  return nb::cast(std::move(*array));
}

const Bindings kExchange([](nb::module_& module) { module.def("borrow_tensor", borrow_tensor); });

}  // namespace

CallArrays::CallArrays(nb::handle otherwise) : otherwise_(otherwise) {
  constexpr int kUsualArrays = 6;
  held_.reserve(kUsualArrays);
}

const Array* CallArrays::take(nb::handle object, const char* what, bool contiguous) {
  if (object.is_none()) return nullptr;
  if (otherwise_.is_none()) return &held_.emplace_back(nb::cast<const Array&>(object));
  std::optional<Array> array = exchange(object);
  if (!array || !fold_rows(*array) || (contiguous && !array->is_row_major())) {
    array = nb::cast<const Array&>(otherwise_(object, what, contiguous));
  } else if (held_.empty() && !array->queue) {  // They are all on one device.
    const NeedsHost guard;
  }
  return &held_.emplace_back(std::move(*array));
}

}  // namespace smalt::python
