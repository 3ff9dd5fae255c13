// Making, viewing and casting tensors. These are over half of a model's calls, and so are spared
// the boxing.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

c10::Device place_of_new(std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return device.value_or(kDeviceType);
}

at::Tensor new_empty(at::IntArrayRef sizes, std::optional<ScalarType> dtype,
                     std::optional<at::Layout> /*layout*/, std::optional<c10::Device> device,
                     std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  return empty_in(place_of_new(device, pinned), sizes, c10::dtype_or_default(dtype), format);
}

at::Tensor new_empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                             std::optional<ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                             std::optional<c10::Device> device, std::optional<bool> pinned) {
  return empty_strided_on(place_of_new(device, pinned), sizes, strides,
                          c10::dtype_or_default(dtype));
}

// Autocast's casts, which PyTorch would make with three more dispatches.
at::Tensor converted_copy(const at::Tensor& self, std::optional<ScalarType> dtype,
                          std::optional<at::Layout> layout, std::optional<c10::Device> device,
                          std::optional<bool> pinned, bool non_blocking,
                          std::optional<at::MemoryFormat> format) {
  const auto is_real = [](ScalarType type) { return c10::isFloatingType(type) && dtype_for(type); };
  if (!dtype || !is_real(*dtype) || !is_real(self.scalar_type()) || !self.is_privateuseone() ||
      device.value_or(self.device()) != self.device() ||
      layout.value_or(at::kStrided) != at::kStrided || pinned.value_or(false) ||
      format.value_or(at::MemoryFormat::Preserve) != at::MemoryFormat::Preserve || self.is_neg() ||
      self._is_zerotensor() || self.dim() >= kMaxRank || !self.is_non_overlapping_and_dense()) {
    return at::native::_to_copy(self, dtype, layout, device, pinned, non_blocking, format);
  }
  at::Tensor result = empty_strided_on(self.device(), self.sizes(), self.strides(), *dtype);
  copy(current_queue(self.device()), view_of(result), view_of(self));
  return result;
}

}  // namespace

at::Tensor empty_in(c10::Device device, at::IntArrayRef sizes, ScalarType dtype,
                    std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(kDeviceType), kDeviceKeys, dtype,
                                   format);
}

at::Tensor empty_strided_on(c10::Device device, at::IntArrayRef sizes, at::IntArrayRef strides,
                            ScalarType dtype) {
  const c10::DeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kDeviceType),
                                           kDeviceKeys, dtype);
}

// A view only describes memory, so PyTorch's own functions serve.
void install_unboxed(torch::Library& aten) {
  aten.impl("empty.memory_format", TORCH_FN(new_empty));
  aten.impl("empty_strided", TORCH_FN(new_empty_strided));
  aten.impl("_to_copy", TORCH_FN(converted_copy));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("unfold", TORCH_FN(at::native::unfold));
  aten.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  aten.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
}

}  // namespace smalt::shim
