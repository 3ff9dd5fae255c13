// The portable kernels of linear algebra.
#pragma once

#include "kernels/linalg/gemm.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::linalg {

using Kernels = KernelList<PortableGemm>;

}  // namespace smalt::linalg
