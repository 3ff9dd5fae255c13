#include "runtime/trace.hpp"

#include <cstdio>

#include "runtime/profile.hpp"
#include "smalt/settings.hpp"

namespace smalt::detail {

void launch_traced(const Queue& queue, const backend::Launch& launch) {
  if (settings().trace.get()) {
    std::fprintf(stderr, "smalt: %s: %s [%s] groups=%ld size=%d scratch=%ld\n",
                 queue.device().name().c_str(), launch.kernel.name.c_str(),
                 launch.kernel.variant.c_str(), launch.shape.groups, launch.shape.group_size,
                 launch.shape.scratch_bytes);
  }
  if (is_profiling()) return launch_profiled(queue, launch);
  queue.backend().launch(launch);
}

}  // namespace smalt::detail
