#include "smalt/launch.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "runtime/state.hpp"
#include "smalt/error.hpp"

namespace smalt {

LaunchShape shape_for_items(const DeviceInfo& device, i64 count, i64 cost) {
  LaunchShape shape;
  const i64 members = std::clamp(shape.group_size, device.min_group_size, device.max_group_size);
  const i64 items_per_group = std::max(members, device.throughput.least_group_work / cost);
  shape.groups = std::min(ceil_div(count, items_per_group),
                          i64{device.compute_units} * device.throughput.groups_per_unit);
  return shape;
}

// Two threads may both load a kernel; either result serves.
void* Kernel::load(Device device) const {
  std::atomic<void*>& slot = loaded_.at(device.state().ordinal);
  void* loaded = slot.load(std::memory_order_acquire);
  if (loaded == nullptr) {
    loaded = device.backend().load(source_);
    slot.store(loaded, std::memory_order_release);
  }
  return loaded;
}

std::string type_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : type.name();
}

KernelSource describe_kernel(const std::type_info& type, const char* header, const char* variant) {
  KernelSource kernel;
  kernel.name = kernel.type = type_name(type);
  for (const std::string_view noise : {"smalt::", "(anonymous namespace)::"}) {
    for (auto at = kernel.name.find(noise); at != std::string::npos; at = kernel.name.find(noise)) {
      kernel.name.erase(at, noise.size());
    }
  }
  kernel.variant = variant;
  if (header != nullptr) kernel.source = concat("#include \"", header, "\"\n");
  return kernel;
}

const Kernel& keep_kernel(KernelSlot& slot, const std::type_info& type, const char* header,
                          const char* variant) {
  const Kernel* kept = slot.load();
  if (kept != nullptr) return *kept;
  auto made = std::make_unique<const Kernel>(describe_kernel(type, header, variant));
  return slot.compare_exchange_strong(kept, made.get()) ? *made.release() : *kept;
}

}  // namespace smalt
