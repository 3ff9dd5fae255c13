// The entry point of one instruction set's library, and its copy of the portable kernels. Those
// for tensors are in tensors.cpp, so that the two files compile side by side.
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/kmeans/list.hpp"
#include "kernels/linalg/list.hpp"
#include "kernels/nn/list.hpp"

namespace {
const smalt::cpu::RegisterKernels<decltype(smalt::linalg::Kernels{} + smalt::nn::Kernels{} +
                                           smalt::kmeans::Kernels{})>
    kPortable;
}

extern "C" SMALT_API void smalt_cpu_tables(smalt::cpu::Tables* tables) {
  *tables = {&smalt::cpu::kernels(), &smalt::backend::extensions()};
}
