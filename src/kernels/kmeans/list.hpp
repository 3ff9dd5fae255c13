#pragma once

#include "kernels/kmeans/batch/list.hpp"
#include "kernels/kmeans/codebook/list.hpp"
#include "kernels/kmeans/cosine/list.hpp"
#include "kernels/kmeans/lloyd/list.hpp"
#include "kernels/kmeans/minibatch/list.hpp"
#include "kernels/kmeans/seeding/list.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using KernelsOf = decltype(SeedingKernels<T>{} + LloydKernels<T>{} + BatchKernels<T>{} +
                           CodebookKernels<T>{} + CosineKernels<T>{} + MiniBatchKernels<T>{});

using Kernels = decltype(KernelsOf<float>{} + KernelsOf<double>{});

}  // namespace smalt::kmeans
