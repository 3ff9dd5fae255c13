// How the CPU enters a kernel, whether it was compiled with the library or at run time.
#pragma once

#include "smalt/kernel/group.hpp"

namespace smalt::cpu {

using Entry = void (*)(const void* arguments, const target::Member& member);

template <class Kernel>
void run_group(const void* arguments, const target::Member& member) {
  // A local copy, which the compiler knows that no store of the kernel's can change.
  const Kernel kernel = *static_cast<const Kernel*>(arguments);
  Group group(member);
  kernel(group);
}

}  // namespace smalt::cpu
