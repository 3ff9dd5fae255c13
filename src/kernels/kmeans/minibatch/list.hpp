#pragma once

#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using MiniBatchKernels = KernelList<>;

}  // namespace smalt::kmeans
