#pragma once

#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using BatchKernels = KernelList<>;

}  // namespace smalt::kmeans
