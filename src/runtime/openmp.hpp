// Borrowing the threads of the process's OpenMP runtime, such as PyTorch's.
//
// After each of its own loops, such a team spins for milliseconds. A second set of threads would
// have to fight it for the cores, in every program that alternates between its operators and ours.
#pragma once

namespace smalt::backend {

bool run_on_openmp_team(int threads, void (*body)(const void* context, int thread),
                        const void* context);

// Calls body(thread), which must not throw, on each thread of the team; the caller is number 0.
// False, having done nothing, unless the caller has a team of that size that is safe to use.
template <class Body>
bool run_on_openmp_team(int threads, const Body& body) {
  return run_on_openmp_team(
      threads,
      [](const void* context, int thread) { (*static_cast<const Body*>(context))(thread); }, &body);
}

}  // namespace smalt::backend
