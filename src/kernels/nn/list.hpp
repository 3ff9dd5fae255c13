#pragma once

#include "smalt/kernel/list.hpp"

namespace smalt::nn {

using Kernels = KernelList<>;

}  // namespace smalt::nn
