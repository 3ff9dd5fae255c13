// What Device::load returns.
#pragma once

#include "backends/cuda/runtime/compiler.hpp"
#include "backends/cuda/runtime/driver.hpp"

namespace smalt::cuda {

class LoadedKernel {
 public:
  LoadedKernel() = default;  // For a LibraryCall.
  // Compiles it. The PyTorch device's kernels compile in the background; see Backlog.
  LoadedKernel(const Compiler& compiler, const KernelSource& source, const DeviceInfo& device);

  bool is_library_call() const { return entry_.empty(); }
  bool is_ready() const { return ready_.load(std::memory_order_acquire); }
  // Valid only for a kernel that compiles in the background.
  const std::shared_future<void>& compilation() const { return compilation_; }
  // Waits for that, and gives the code to the driver. The device's context must be current.
  void make_ready();

  CUfunction function = nullptr;
  int max_group_size = 0;  // Its registers may allow fewer threads than the device does.
  bool uses_pdl = false;   // See wait_for_grid_dependency().

 private:
  std::function<std::string()> compile_;
  std::string entry_;
  int shared_bytes_ = 0;
  std::string cubin_;
  std::shared_future<void> compilation_;
  std::recursive_mutex mutex_;
  std::atomic<bool> ready_ = true;
};

}  // namespace smalt::cuda
