// The kernels that were compiled with the library. Each has a device image of its own, so the
// driver compiles only those that are launched, and a device need support only those.
#pragma once

#define SMALT_TARGET_HEADER "smalt/kernel/target/sycl.hpp"

#include "backends/sycl/runtime/entry.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::intel {

inline backend::Registry<Entry>& kernels() {
  static backend::Registry<Entry> registry;
  return registry;
}

// A static object of this type makes a KernelList launchable.
template <class List>
struct RegisterKernels {
  RegisterKernels() {
    List::for_each(
        []<class Kernel> { kernels().add(type_name(typeid(Kernel)), Entries<>::of<Kernel>); });
  }
};

}  // namespace smalt::intel
