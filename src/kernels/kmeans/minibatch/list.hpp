#pragma once

#include "kernels/kmeans/minibatch/step.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using MiniBatchKernels =
    KernelList<GatherBatch<T>, AbsorbBatch<T>, ReassignCentres<T>, ConcludeStep<T>>;

}  // namespace smalt::kmeans
