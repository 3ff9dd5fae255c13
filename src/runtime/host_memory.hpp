// How much more of the host's memory this process can use without being killed.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt::detail {

// The least that the machine and the container have left, counting the file cache as free.
i64 available_host_memory();

}  // namespace smalt::detail
