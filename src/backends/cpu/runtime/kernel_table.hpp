// The CPU's kernels are compiled once for each instruction set, each set into its own library, so
// that no inline function built for a wide set can stand in for a narrow one's.
#pragma once

#include <cstring>

#include "backends/cpu/runtime/entry.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::cpu {

// What a kernel library gives the back end, through `void smalt_cpu_tables(Tables*)`.
struct Tables {
  const backend::Registry<Entry>* kernels = nullptr;
  const backend::Registry<void*>* extensions = nullptr;
};

inline backend::Registry<Entry>& kernels() {
  static backend::Registry<Entry> registry;
  return registry;
}

// A static object of this type makes a KernelList launchable. Tuned kernels are ordinary kernels
// that use vector instructions.
template <class List>
struct RegisterKernels {
  RegisterKernels() {
    List::for_each(
        []<class Kernel> { kernels().add(type_name(typeid(Kernel)), run_group<Kernel>); });
  }
};

}  // namespace smalt::cpu
