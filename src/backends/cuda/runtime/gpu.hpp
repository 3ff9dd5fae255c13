// What the planners of tuned kernels know of a GPU.
#pragma once

#include <string>

#include "smalt/error.hpp"
#include "smalt/launch.hpp"
#include "smalt/settings.hpp"

namespace smalt::cuda {

enum class MatrixUnit : u8 { none, mma_sync, wgmma };

// Plain data, so that kernels can be planned and compiled for a GPU that is not there.
struct Gpu {
  int capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  i64 shared_bytes = 0;  // The most for one block.

  static Gpu of(const DeviceInfo& device) {
    return {std::stoi(device.architecture.substr(3)), device.compute_units,
            device.scratchpad_bytes};
  }

  MatrixUnit matrix_unit() const {
    if (capability < 80) return MatrixUnit::none;
    return capability == 90 && !settings().cuda_mma_sync.get() ? MatrixUnit::wgmma
                                                               : MatrixUnit::mma_sync;
  }
};

// The process's one Kernel for this source, so that equal plans share their loaded code.
const Kernel& shared_kernel(const KernelSource& source);

}  // namespace smalt::cuda
