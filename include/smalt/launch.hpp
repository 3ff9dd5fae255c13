// What to run, and on how many groups.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <string>
#include <typeinfo>

#include "smalt/device.hpp"

namespace smalt {

struct LaunchShape {
  i64 groups = 1;
  // A wish: the device picks the nearest size that it has. GPUs want a multiple of 32.
  int group_size = 256;
  i64 scratch_bytes = 0;
};

// A shape for a kernel that loops over Group::items(count). `cost` is an item's work in simple
// operations, which decides how few items are worth a CPU thread.
SMALT_API LaunchShape shape_for_items(const DeviceInfo& device, i64 count, i64 cost = 1);

// A back end either holds `type` already compiled, or compiles `source`.
struct KernelSource {
  std::string name;                  // For traces and errors.
  std::string variant = "portable";  // The same.
  std::string type;                  // The kernel's struct, fully qualified.
  std::string source;                // A translation unit that defines it.
  // A tuned GPU kernel's fixed group size, and how many groups should share a compute unit. They
  // set the compiler's register budget; zero leaves it the choice.
  int group_size = 0;
  int groups_per_unit = 0;
  // A user's own files, by the names that `source` and they include each other by.
  std::map<std::string, std::string> headers;
  // The struct's members by byte offset, where known, for the emulator's errors.
  struct Member {
    std::string name;
    int rank = 0;  // Of a StridedView.
  };
  std::map<i64, Member> members;
};

// A kernel, and what each device has made of it so far.
class SMALT_API Kernel {
 public:
  static constexpr int kMaxDevices = 64;

  explicit Kernel(KernelSource source) : source_(std::move(source)) {}

  const KernelSource& source() const { return source_; }
  // Compiles or finds the kernel on first use. Launching does this too.
  void* load(Device device) const;

 private:
  KernelSource source_;
  mutable std::array<std::atomic<void*>, kMaxDevices> loaded_{};
};

// The spelling of a type in source code, the same under every compiler of this platform.
SMALT_API std::string type_name(const std::type_info& type);
SMALT_API KernelSource describe_kernel(const std::type_info& type, const char* header,
                                       const char* variant);
// Such a Kernel, which `slot` keeps as long as the process. A function's static would do, but its
// guard stays locked in a child that is forked while another thread is initialising it.
using KernelSlot = std::atomic<const Kernel*>;
SMALT_API const Kernel& keep_kernel(KernelSlot& slot, const std::type_info& type,
                                    const char* header, const char* variant);

// The Kernel of one of the library's own structs. A portable one names its header in `kHeader`;
// a tuned one names its variant in `kVariant`.
template <class Arguments>
const Kernel& kernel_of() {
  const char* header = nullptr;
  const char* variant = "portable";
  if constexpr (requires { Arguments::kHeader; }) header = Arguments::kHeader;
  if constexpr (requires { Arguments::kVariant; }) variant = Arguments::kVariant;
  static constinit KernelSlot slot;
  return keep_kernel(slot, typeid(Arguments), header, variant);
}

}  // namespace smalt
