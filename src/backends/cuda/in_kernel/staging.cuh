// Gives each group of a user's kernel its own copy of the networks' weights, in shared memory.
#pragma once

#include "backends/cuda/in_kernel/evaluator.cuh"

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
    group.barrier();
    kernel(group);
  }

 private:
  static SMALT_INLINE void stage(Group& group, const detail::NetworkData& data) {
    group.scratch<u8>(data.packed.size());
    auto* const to = reinterpret_cast<uint4*>(target::shared_memory + data.staged_at);
    const auto* const from = reinterpret_cast<const uint4*>(data.packed.data());
    const int count = static_cast<int>(data.packed.size() / sizeof(uint4));
#pragma unroll 8
    for (int i = group.rank(); i < count; i += group.size()) to[i] = __ldcg(from + i);
  }
};

}  // namespace smalt::cuda
