// The entry point of one instruction set's library, and its copy of the portable kernels.
#include "backends/cpu/kernel_table.hpp"
#include "kernels/all.hpp"

namespace {
const smalt::cpu::RegisterKernels<smalt::PortableKernels> kPortable;
}

extern "C" SMALT_API void smalt_cpu_tables(smalt::cpu::Tables* tables) {
  *tables = {&smalt::cpu::kernels(), &smalt::backend::extensions()};
}
