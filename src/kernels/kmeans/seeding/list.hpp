#pragma once

#include "kernels/kmeans/seeding/rounds.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using SeedingKernels =
    KernelList<WeighSpans<T>, DrawSeeds<T>, TrySeeds<T>, WeighSpans<T, Unbounded<T>>,
               DrawSeeds<T, Unbounded<T>>, TrySeedsUnbounded<T>>;

}  // namespace smalt::kmeans
