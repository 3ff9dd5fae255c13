// Compiles the kernels of a piece of work side by side, where launching would take them in turn.
#pragma once

#include <atomic>
#include <functional>
#include <span>

#include "smalt/queue.hpp"

namespace smalt {

// Runs `work` with this thread's launches on `queue` noted instead of made, then loads their
// kernels. Fills and copies do happen, and `work` must not depend on what those kernels write.
SMALT_API void rehearse(const Queue& queue, const std::function<void()>& work);

// Whether this thread is rehearsing on the queue, in which case the kernel has been noted.
bool note_if_rehearsing(const Queue& queue, const Kernel& kernel);

// Loads them in parallel, or notes them for the rehearsal in progress.
SMALT_API void load_together(Device device, std::span<const Kernel* const> kernels);

// Runs work of up to 32 kinds, and on a GPU rehearses the first of each kind.
class Rehearsals {
 public:
  template <class Work>
  void run(const Queue& queue, int kind, const Work& work) const {
    run(queue, kind, work, [] {});
  }

  // The sequel is work that is likely to come later. It is only rehearsed.
  template <class Work, class Sequel>
  void run(const Queue& queue, int kind, const Work& work, const Sequel& sequel) const {
    const u32 bit = 1U << kind;
    if (queue.device().info().throughput.runs_behind_host && (seen_.load() & bit) == 0) {
      seen_ |= bit;
      rehearse(queue, [&] {
        work();
        sequel();
      });
    }
    work();
  }

 private:
  mutable std::atomic<u32> seen_ = 0;
};

}  // namespace smalt
