#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/kmeans/list.hpp"

namespace {
const smalt::cpu::RegisterKernels<smalt::kmeans::Kernels> kPortableKMeans;
}
