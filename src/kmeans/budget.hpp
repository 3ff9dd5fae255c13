// How many rows a device can take at once.
#pragma once

#include "kmeans/dataset.hpp"

namespace smalt::kmeans {

// SMALT_KMEANS_MEMORY in bytes, or else most of the device's memory.
SMALT_API i64 memory_budget(const DeviceInfo& device);

// An upper bound on the device memory of a call. It knows nothing of the values.
struct Footprint {
  // `work` is the type of the arithmetic, and `trials` that of k-means++.
  Footprint(const DeviceInfo& device, const Input& input, i64 clusters, i64 trials, DType work);

  i64 bytes(i64 rows) const { return fixed + rows * (copy_per_row + work_per_row); }

  i64 fixed = 0;
  i64 copy_per_row = 0;  // Of the caller's arrays, where the device cannot use them in place.
  i64 work_per_row = 0;
};

// One span if all the rows fit in the budget; else equal chunks, small enough that the next one's
// copy fits too. Throws if SMALT_KMEANS_MEMORY is too small for that.
Spans plan_chunks(const DeviceInfo& device, const Input& input, const Footprint& footprint);

}  // namespace smalt::kmeans
