// Chooses and launches the grid encoding's tuned kernels.
#pragma once

#include "backends/cuda/grid/form.cuh"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cuda {

struct GridKernel {
  enum class Role : u8 {
    all_levels,
    coarse_levels,  // In shared memory.
    fine_levels,    // While the coarse ones run, which it takes too if they are left to it.
  };

  nn::GridTask task;
  GridForm form;
  Role role = Role::all_levels;
  int levels_together = 0;  // By a block that gathers into a row-major result; otherwise zero.

  KernelSource source() const;
};

// As nn::TunedNetworks::run_grid.
bool run_tuned_grid(const Queue& queue, nn::GridTask task, const nn::GridPass& pass, int order,
                    std::span<const nn::GridLevel> levels);

}  // namespace smalt::cuda
