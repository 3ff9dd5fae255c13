// Compiling while the program goes on.
#pragma once

#include <functional>
#include <future>

#include "smalt/export.hpp"

namespace smalt::backend {

// Runs `task` on another thread, beside as many others as the host has processors. The calling
// thread waits for its tasks when it ends, so that none outlives the libraries that it uses.
SMALT_API std::shared_future<void> in_background(std::function<void()> task);

inline bool has_ended(const std::shared_future<void>& task) {
  return task.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// Throws only for an interrupt.
SMALT_API void wait_for_end(const std::shared_future<void>& task);

}  // namespace smalt::backend
