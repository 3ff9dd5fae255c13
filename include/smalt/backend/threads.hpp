// The process's one pool of worker threads.
#pragma once

#include "smalt/export.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt::backend {

inline constexpr int kMaxThreads = 1024;

// settings().num_threads.
SMALT_API int thread_count();

SMALT_API void run_tasks(i64 count, void (*task)(const void* context, i64 index),
                         const void* context, int threads);

// Calls task(index) for each index below `count`, on the pool and the calling thread, and rethrows
// the first exception. A call made while the pool is busy runs on its own thread alone. Tasks
// may call check_interrupt() on any of the threads.
template <class Task>
void parallel_for(i64 count, const Task& task, int threads = thread_count()) {
  run_tasks(
      count, [](const void* context, i64 index) { (*static_cast<const Task*>(context))(index); },
      &task, threads);
}

SMALT_API void parallel_copy(void* to, const void* from, i64 bytes);

}  // namespace smalt::backend
