// The entry point of one instruction set's library, and its copy of the networks' portable kernels.
// Those for grids, KMeans and tensors are in their folders.
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/linalg/list.hpp"
#include "kernels/nn/list.hpp"

namespace {
const smalt::cpu::RegisterKernels<decltype(smalt::linalg::Kernels{} + smalt::nn::UsualKernels{})>
    kPortableNetworks;
}

extern "C" SMALT_API void smalt_cpu_tables(smalt::cpu::Tables* tables) {
  *tables = {&smalt::cpu::kernels(), &smalt::backend::extensions()};
}
