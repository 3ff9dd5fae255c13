#pragma once

#include "kernels/kmeans/cosine/project.hpp"
#include "kernels/kmeans/cosine/scale_rows.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using CosineKernels = KernelList<ScaleRows<T>, MarkZeroRows<T>, ProjectCentres<T>>;

}  // namespace smalt::kmeans
