#include "runtime/trace.hpp"

#include <cstdio>

#include "smalt/backend/environment.hpp"

namespace smalt::detail {

void launch_traced(const Queue& queue, const backend::Launch& launch) {
  static const bool printing = backend::environment_flag("SMALT_TRACE");
  if (printing) {
    std::fprintf(stderr, "smalt: %s: %s [%s] groups=%ld size=%d scratch=%ld\n",
                 queue.device().name().c_str(), launch.kernel.name.c_str(),
                 launch.kernel.variant.c_str(), launch.shape.groups, launch.shape.group_size,
                 launch.shape.scratch_bytes);
  }
  queue.backend().launch(launch);
}

}  // namespace smalt::detail
