// Finding devices.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "smalt/export.hpp"
#include "smalt/kernel/dtype.hpp"

namespace smalt {

class Queue;
namespace backend {
class Device;
}
namespace detail {
struct DeviceState;
}

enum class DeviceKind : u8 { cpu, gpu, emulator };

// How a device is kept busy. Host logic plans by these, and never by the device's kind. They change
// speed and the order of sums, but any values give right results. The defaults suit a CPU.
struct Throughput {
  int groups_per_unit = 4;   // In a launch that loops over its items. A few even out slow units.
  int members_per_unit = 1;  // That must be running to hide a compute unit's latencies.
  i64 least_group_work = 1 << 15;  // Simple operations that repay starting a group.
  i64 chunk_values = 2 << 20;      // Intermediate values to make at once.
  bool runs_behind_host = false;   // Launches pile up, and waiting for one idles the device.
  bool has_quick_atomics = false;  // Of floats, in device memory.

  bool needs_many_members() const { return members_per_unit > 1; }

  static constexpr Throughput of_a_gpu() { return {32, 2048, 0, 64 << 20, true, true}; }
};

struct DeviceInfo {
  std::string name;                   // "cpu", "cuda:0"
  std::string description;            // "NVIDIA H100 80GB HBM3"
  std::string architecture;           // "avx512", "sm_90"
  DeviceKind kind = DeviceKind::cpu;  // For people, and for "auto".
  i64 memory_bytes = 0;
  int compute_units = 1;  // Threads or multiprocessors.
  // A launch's group size is brought within these.
  int min_group_size = 1;
  int max_group_size = 1;
  i64 scratchpad_bytes = 0;  // The most that a group can have.
  bool has_float64 = true;
  bool uses_host_memory = false;             // Kernels can use any host pointer in place.
  DType fastest_precision = DType::float32;  // Of matrix products.
  bool finds_races = false;
  Throughput throughput;
  std::vector<std::pair<std::string, std::string>> details;  // Shown by `smalt devices`.
};

// What a job asks of the device that "auto" picks.
struct DeviceNeeds {
  bool float64 = false;
};

struct MemoryStats {
  i64 in_use = 0;
  i64 peak_in_use = 0;
  i64 cached = 0;
};

// A handle. Devices last as long as the process, and any thread may use them.
class SMALT_API Device {
 public:
  // "cpu", "cuda" (the same as "cuda:0"), ... "auto" is SMALT_DEVICE if that is set, else the best
  // GPU that meets `needs`, else the CPU. Throws if the device is missing, and says why.
  explicit Device(std::string_view name = "auto", DeviceNeeds needs = {});
  explicit Device(detail::DeviceState& state) : state_(&state) {}

  const DeviceInfo& info() const;
  const std::string& name() const { return info().name; }

  // The default queue: on CUDA, the default stream.
  Queue queue() const;
  Queue create_queue() const;
  // A queue over the caller's own stream, which must outlive the queue's use.
  Queue adopt_queue(std::uintptr_t native_stream) const;

  MemoryStats memory() const;
  void reset_peak_memory() const;
  // What could be allocated now: the memory that no process is using, and Smalt's idle cache.
  i64 available_memory() const;
  void release_cached_memory() const;
  // Keeps 256 MiB of it for the next job.
  void trim_cached_memory() const;

  // The back end's implementation of an optional interface, or null. See backend/registry.hpp.
  template <class Interface>
  Interface* extension() const {
    return static_cast<Interface*>(find_extension(Interface::kName));
  }
  // The same for tuned kernels, which settings().portable hides.
  template <class Interface>
  Interface* tuned() const {
    return portable_only() ? nullptr : extension<Interface>();
  }

  backend::Device& backend() const;
  detail::DeviceState& state() const { return *state_; }
  bool operator==(const Device&) const = default;

 private:
  void* find_extension(std::string_view interface) const;
  static bool portable_only();

  detail::DeviceState* state_;
};

// Every usable device, the CPU first.
SMALT_API std::vector<Device> devices();

// Device::release_cached_memory, for every device that has been used.
SMALT_API void empty_cache();

struct MissingBackend {
  std::string name;
  std::string reason;  // With the remedy.
};
SMALT_API std::vector<MissingBackend> missing_backends();

}  // namespace smalt
