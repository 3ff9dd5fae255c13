// Compiles a call's kernels side by side, where its launches would compile them one by one.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "smalt/launch.hpp"

namespace smalt::kmeans {

using KernelNeeds = std::vector<const Kernel*>;
// Numbers that calls share if they need the same kernels.
using CallKind = std::array<i64, 6>;

// Asks for the list only on a GPU, and only for its first call of this kind. A kernel that the list
// lacks is still compiled when it is launched.
void compile_ahead(Device device, const CallKind& kind,
                   const std::function<void(KernelNeeds&)>& list);

}  // namespace smalt::kmeans
