// Which implementation of Tile a device runs.
#pragma once

#include <optional>
#include <string>

#include "smalt/queue.hpp"

namespace smalt::intel {

struct MatrixUnit {
  int lanes;
  bool xmx;

  // XMX, if the device has it and it passes the self-check, which the first call runs.
  static MatrixUnit of(Device device);

  template <template <int, bool> class Template>
  const Kernel& kernel() const {
    if (lanes == 8) return xmx ? kernel_of<Template<8, true>>() : kernel_of<Template<8, false>>();
    return xmx ? kernel_of<Template<16, true>>() : kernel_of<Template<16, false>>();
  }
};

// What is wrong with `candidate`, if anything. Both kernels take ProbeArguments.
std::optional<std::string> self_check(Device device, const Kernel& candidate,
                                      const Kernel& reference);

}  // namespace smalt::intel
