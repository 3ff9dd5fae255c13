#include "backends/emu/portable.hpp"

#include "kernels/all.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::emu {

Entry find_portable_kernel(std::string_view type) {
  static const auto kernels = [] {
    backend::Registry<Entry> table;
    PortableKernels::for_each(
        [&]<class Kernel> { table.add(type_name(typeid(Kernel)), run_tile<Kernel>); });
    return table;
  }();
  return kernels.find(type);
}

}  // namespace smalt::emu
