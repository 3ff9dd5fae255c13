// What the files of the device itself share, apart from its operators.
#pragma once

#include "call.hpp"

namespace smalt::shim {

// These register with PyTorch, as part of install_device().
void install_pinned_memory();
void install_profiler();

// Converts between tensors on one device, either or both of an 8-bit floating type.
void convert_float8(const at::Tensor& to, const at::Tensor& from);

}  // namespace smalt::shim
