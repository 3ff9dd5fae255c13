// How the emulator enters a kernel, whether it was compiled with the library or at run time.
#pragma once

#include "smalt/kernel/group.hpp"

namespace smalt::emu {

using Entry = void (*)(const void* arguments, const target::Place& place, target::Machine& machine);

template <class Kernel>
void run_tile(const void* arguments, const target::Place& place, target::Machine& machine) {
  target::machine = &machine;
  const Kernel kernel = target::read_value(static_cast<const Kernel*>(arguments));
  Group group{target::Member(place)};
  kernel(group);
}

}  // namespace smalt::emu
