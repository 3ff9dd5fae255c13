// Every launch passes through here on its way to the back end.
#pragma once

#include "smalt/backend/backend.hpp"
#include "smalt/queue.hpp"

namespace smalt::detail {

// Launches, under any Profiler, and first prints a line to standard error if SMALT_TRACE is set.
void launch_traced(const Queue& queue, const backend::Launch& launch);

}  // namespace smalt::detail
