// The library's own kernels, compiled for the emulator.
#pragma once

#include <string_view>

#include "backends/emu/entry.hpp"

namespace smalt::emu {

// Null if there is none of this type.
Entry find_portable_kernel(std::string_view type);

}  // namespace smalt::emu
