#include "backends/cuda/runtime/gpu.hpp"

#include <map>
#include <mutex>

namespace smalt::cuda {

const Kernel& shared_kernel(const KernelSource& source) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<std::string, Kernel>;
  const std::scoped_lock lock(mutex);
  return kernels
      .try_emplace(
          concat(source.type, source.source, source.group_size, ' ', source.groups_per_unit),
          source)
      .first->second;
}

}  // namespace smalt::cuda
