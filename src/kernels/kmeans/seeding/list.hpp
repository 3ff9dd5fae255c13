#pragma once

#include "kernels/kmeans/seeding/unbounded.hpp"
#include "kernels/kmeans/seeding/walk.hpp"
#include "kernels/kmeans/seeding/wide.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

// Only float32 is pooled.
KernelList<WeighRows, DrawCandidates, PackPoints, MarkRows, FindRejections<>, ChooseTrials,
           TryCandidates<>, MeasurePairs<>>
pooled_kernels(float);
KernelList<> pooled_kernels(double);

template <class T>
using SeedingKernels = decltype(KernelList<WeighSpans<T>, DrawSeeds<T>, TrySeeds<T>, TryMeasured<T>,
                                           WeighSpans<T, Unbounded<T>>, DrawSeeds<T, Unbounded<T>>,
                                           TrySeedsUnbounded<T>>{} +
                                pooled_kernels(T{}));

}  // namespace smalt::kmeans
