// The entry point of one instruction set's library, and its copy of the networks' portable kernels.
// Those for KMeans and tensors are in their folders, so that the files compile side by side.
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/linalg/list.hpp"
#include "kernels/nn/list.hpp"

namespace {
const smalt::cpu::RegisterKernels<decltype(smalt::linalg::Kernels{} + smalt::nn::Kernels{})>
    kPortable;
}

extern "C" SMALT_API void smalt_cpu_tables(smalt::cpu::Tables* tables) {
  *tables = {&smalt::cpu::kernels(), &smalt::backend::extensions()};
}
