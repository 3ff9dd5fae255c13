// What this process may use of the machine, within its affinity and its control groups.
#pragma once

#include "smalt/export.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt::backend {

SMALT_API int host_processors();
SMALT_API i64 host_memory();
// How much more can be used without being killed, counting the file cache as free.
SMALT_API i64 available_host_memory();

}  // namespace smalt::backend
