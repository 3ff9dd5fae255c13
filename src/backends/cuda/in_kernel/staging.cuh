// Gives each group of a user's kernel its own copy of the networks' weights, in shared memory.
#pragma once

#include "backends/cuda/in_kernel/evaluator.cuh"
#include "backends/cuda/ptx/async_copy.cuh"

namespace smalt::cuda {

template <class Plan>
using StagedWarpEvaluator = WarpEvaluator<Plan, Space::shared>;

// `Offsets` are those of the kernel's Network members. Their weights take the start of the
// scratchpad, and the launch has asked for that much more.
template <class Kernel, int... Offsets>
struct WithStagedWeights {
  Kernel kernel;

  SMALT_INLINE void operator()(Group& group) const {
    const auto* const members = reinterpret_cast<const u8*>(&kernel);
    (stage(group, *reinterpret_cast<const detail::NetworkData*>(members + Offsets)), ...);
    await_own_copies();
    group.barrier();
    kernel(group);
  }

 private:
  static SMALT_INLINE void stage(Group& group, const detail::NetworkData& data) {
    group.scratch<u8>(data.packed.size());
    const u32 to = shared_address(target::shared_memory) + data.staged_at;
    for (int at = 16 * group.rank(); at < data.packed.size(); at += 16 * group.size()) {
      copy_piece(to + at, data.packed.data() + at, 16);
    }
  }
};

}  // namespace smalt::cuda
