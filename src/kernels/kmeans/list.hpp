#pragma once

#include "kernels/kmeans/assign.hpp"
#include "kernels/kmeans/distances.hpp"
#include "kernels/kmeans/hamerly.hpp"
#include "kernels/kmeans/seeding.hpp"
#include "kernels/kmeans/survey.hpp"
#include "kernels/kmeans/update.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using KernelsOf = KernelList<GatherRows<T>, SurveyRows<T>, CountRows<T>, ReduceStats<T>,
                             WeighSpans<T>, DrawSeeds<T>, TrySeeds<T>, FrameCentres<T>,
                             MeasureDrift<T>, Assign<T>, UpdateCentres<T>, ConcludeIteration<T>,
                             RelocateRows<T>, MeasureCost<T>, Transform<T>, MendDistances<T>,
                             WeighSpans<T, Unbounded<T>>, DrawSeeds<T, Unbounded<T>>,
                             TrySeedsUnbounded<T>, MeasureCost<T, Solo, Unbounded<T>>>;

using Kernels = decltype(KernelsOf<float>{} + KernelsOf<double>{});

}  // namespace smalt::kmeans
