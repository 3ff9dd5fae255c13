// Which implementation of Tile a device runs.
#pragma once

#include <optional>
#include <string>

#include "backends/sycl/linalg/product.hpp"
#include "smalt/queue.hpp"

namespace smalt::intel {

struct MatrixUnit {
  enum class Kind : u8 { fma, xmx, amx };

  Kind kind;
  int lanes;

  // The one that the device lists, if it passes the self-check, which the first call runs.
  static MatrixUnit of(Device device);
  // For work that tiles speed up only on matrix units. A CPU without any is there to test them.
  static std::optional<MatrixUnit> if_repaid(Device device);

  template <template <class> class Template>
  const Kernel& kernel() const {
    if (kind == Kind::amx) return kernel_of<Template<Amx>>();
    if (kind == Kind::xmx) {
      return lanes == 8 ? kernel_of<Template<Xmx<8>>>() : kernel_of<Template<Xmx<16>>>();
    }
    return lanes == 8 ? kernel_of<Template<Fma<8>>>() : kernel_of<Template<Fma<16>>>();
  }
};

// What is wrong with `candidate`, if anything. Both kernels take ProbeArguments.
std::optional<std::string> self_check(Device device, const Kernel& candidate,
                                      const Kernel& reference);

}  // namespace smalt::intel
