#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/nn/list.hpp"

namespace {
const smalt::cpu::RegisterKernels<smalt::nn::ReplacedKernels> kReplaced;
}
