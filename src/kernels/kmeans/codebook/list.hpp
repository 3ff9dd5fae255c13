#pragma once

#include "kernels/kmeans/codebook/select.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using CodebookKernels = KernelList<Scan<T>, SelectNearest<T>, ReportLabels<T>, SumInertia<T>>;

}  // namespace smalt::kmeans
