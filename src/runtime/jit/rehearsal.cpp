#include "runtime/jit/rehearsal.hpp"

#include <algorithm>
#include <vector>

#include "smalt/backend/host.hpp"
#include "smalt/backend/threads.hpp"
#include "smalt/interrupt.hpp"

namespace smalt {
namespace {

struct Rehearsal {
  const Queue& queue;
  std::vector<const Kernel*> kernels;

  void note(const Kernel& kernel) {
    if (std::ranges::count(kernels, &kernel) == 0) kernels.push_back(&kernel);
  }
};

thread_local Rehearsal* current = nullptr;

}  // namespace

void rehearse(const Queue& queue, const std::function<void()>& work) {
  if (current != nullptr) return;  // The enclosing rehearsal is about to run the work.
  Rehearsal rehearsal{queue, {}};
  current = &rehearsal;
  try {
    work();
  } catch (...) {
    current = nullptr;
    throw;
  }
  current = nullptr;
  load_together(queue.device(), rehearsal.kernels);
}

bool note_if_rehearsing(const Queue& queue, const Kernel& kernel) {
  if (current == nullptr || current->queue != queue) return false;
  current->note(kernel);
  return true;
}

void load_together(Device device, std::span<const Kernel* const> kernels) {
  if (current == nullptr) {
    // Compiling is brief, so it ignores a limit on threads, such as the one that torchrun sets.
    const auto load = [&](i64 index) {
      check_interrupt();
      kernels[index]->load(device);
    };
    static const int kProcessors = backend::host_processors();
    return backend::parallel_for(std::ssize(kernels), load, kProcessors);
  }
  for (const Kernel* kernel : kernels) current->note(*kernel);
}

}  // namespace smalt
