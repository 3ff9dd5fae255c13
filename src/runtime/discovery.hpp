// Loading back-end modules, and choosing among their devices.
#pragma once

#include <string_view>

#include "smalt/device.hpp"

namespace smalt::detail {

// Loads only the modules that the name calls for.
DeviceState& select_device(std::string_view name, DeviceNeeds needs);

}  // namespace smalt::detail
