#include "kmeans/compile_ahead.hpp"

#include <algorithm>
#include <mutex>

#include "runtime/jit/rehearsal.hpp"

namespace smalt::kmeans {

void compile_ahead(Device device, const CallKind& kind,
                   const std::function<void(KernelNeeds&)>& list) {
  constexpr std::size_t kMostRemembered = 256;
  if (!device.info().throughput.runs_behind_host) return;
  {
    static std::mutex mutex;
    static auto& seen = *new std::vector<std::pair<Device, CallKind>>;
    const std::scoped_lock lock(mutex);
    const std::pair call(device, kind);
    if (std::find(seen.begin(), seen.end(), call) != seen.end()) return;
    if (seen.size() == kMostRemembered) seen.clear();
    seen.push_back(call);
  }
  KernelNeeds kernels;
  list(kernels);
  std::erase(kernels, nullptr);
  load_together(device, kernels);
}

}  // namespace smalt::kmeans
