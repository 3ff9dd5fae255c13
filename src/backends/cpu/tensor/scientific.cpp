#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/tensor/scientific_list.hpp"

namespace {
const smalt::cpu::RegisterKernels<smalt::tensor::ScientificKernels> kScientific;
}
