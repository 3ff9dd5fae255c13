// Many k-means problems of one shape in one call. See docs/kmeans-batches.md.
#pragma once

#include "smalt/kmeans.hpp"

namespace smalt {

// A matrix for each problem. They lie `stride` elements apart, and are otherwise like the first. A
// stride of zero gives every problem the same one.
struct ArrayStack {
  ArrayRef first;
  i64 stride = 0;

  ArrayRef operator[](i64 problem) const {
    ArrayRef array = first;
    array.matrix.data =
        static_cast<u8*>(first.matrix.data) + problem * stride * size_of(first.matrix.dtype);
    return array;
  }
};

// The rows and weights are of the types that KMeans takes, on the host or on the device.
struct KMeansProblems {
  i64 count = 1;
  ArrayStack rows;
  std::optional<ArrayStack> weights;  // One column each.
  // Replace seeding, and make one start. They must be no wider than the work's type.
  std::optional<ArrayStack> initial_centres;

  KMeansProblems slice(i64 first, i64 problems) const {
    KMeansProblems part = *this;
    part.count = problems;
    part.rows.first = rows[first];
    if (weights) part.weights = {(*weights)[first], weights->stride};
    if (initial_centres)
      part.initial_centres = {(*initial_centres)[first], initial_centres->stride};
    return part;
  }
};

// The buffers are where the rows are: on their queue, or for host rows on the CPU's.
struct Clusterings {
  DType dtype = DType::float32;  // Of the work and the centres: float32 or float64.
  Buffer<u8> centres;            // [problem][cluster][column]
  Buffer<i32> labels;            // [problem][row]
  std::vector<double> inertia;
  std::vector<i64> iterations;
};

// Fits every problem, and is done when it returns. All use the random numbers of `options.seed`, so
// each gets the bits that it would get from a call of its own. Of the options' callbacks only
// `poll` may be set. In a batch of several, an error names the first problem that is at fault.
SMALT_API Clusterings fit_kmeans(const KMeansProblems& problems, const KMeansOptions& options,
                                 Device device = Device());

}  // namespace smalt
