#pragma once

#include "kernels/kmeans/batch/choose.hpp"
#include "kernels/kmeans/batch/iterate.hpp"
#include "kernels/kmeans/batch/seeding.hpp"
#include "kernels/kmeans/batch/survey.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::kmeans {

template <class T>
using BatchKernels = KernelList<PackStack<T>, SurveyProblems<T>, SeedGreedily<T>, SeedAtRandom<T>,
                                IterateFits<T>, ChooseStarts<T>>;

}  // namespace smalt::kmeans
