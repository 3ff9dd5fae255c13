#pragma once

#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using CodebookKernels = KernelList<>;

}  // namespace smalt::kmeans
