#pragma once

#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

using Kernels = KernelList<>;

}  // namespace smalt::kmeans
