// Ordinary fits of some problems of a batch, side by side.
#pragma once

#include "smalt/kmeans_batch.hpp"

namespace smalt::kmeans {

// Fills these problems' parts of `results`. They are in ascending order. `queue` orders the use of
// all the arrays that are on the device.
void fit_separately(const Queue& queue, const KMeansProblems& problems,
                    const KMeansOptions& options, std::span<const i64> chosen,
                    Clusterings& results);

// Calls work(), and makes any error in its arguments name the problem, if there are several.
void blaming(const KMeansProblems& problems, i64 problem, const std::function<void()>& work);

}  // namespace smalt::kmeans
