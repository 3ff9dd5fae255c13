#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/tensor/moving_list.hpp"

namespace {
const smalt::cpu::RegisterKernels<smalt::tensor::MovingKernels> kMoving;
}
