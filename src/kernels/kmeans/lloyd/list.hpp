#pragma once

#include "kernels/kmeans/assign.hpp"
#include "kernels/kmeans/distances.hpp"
#include "kernels/kmeans/hamerly.hpp"
#include "kernels/kmeans/survey.hpp"
#include "kernels/kmeans/update.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using LloydKernels =
    KernelList<GatherRows<T>, SurveyRows<T>, CountRows<T>, ReduceStats<T>, FrameCentres<T>,
               MeasureDrift<T>, Assign<T>, UpdateCentres<T>, ConcludeIteration<T>, RelocateRows<T>,
               MeasureCost<T>, Transform<T>, MendDistances<T>, MeasureCost<T, Solo, Unbounded<T>>>;

}  // namespace smalt::kmeans
