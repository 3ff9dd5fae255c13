// How launches reach the profilers.
#pragma once

#include "smalt/backend/backend.hpp"
#include "smalt/queue.hpp"

namespace smalt::detail {

bool is_profiling();
// Launches between two events, and tells every Profiler.
void launch_profiled(const Queue& queue, const backend::Launch& launch);
// Tells every Profiler of work that a front end left to another library.
void profile_fallback(const std::string& name, const std::string& device, double seconds);

}  // namespace smalt::detail
