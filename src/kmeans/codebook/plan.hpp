// How a call searches, and how many rows it takes at once. No choice here changes a result.
#pragma once

#include "kmeans/codebook/prepared.hpp"

namespace smalt::kmeans {

// The most memory that a chunk of rows takes, unless a single row needs more.
inline constexpr i64 kMostChunkBytes = 256 << 20;

enum class Method : u8 {
  assign,       // Lloyd's assignment step. It never stores a score, but rounds the centres anew.
  filter,       // The back end's CentreFilter, then SelectNearest.
  scan,         // Scan, then SelectNearest.
  measure_all,  // SelectNearest alone, where scores would rule out too little.
};

template <class T>
struct SearchPlan {
  // A row takes `row_bytes` of the device's memory besides what the search itself needs.
  SearchPlan(Device device, const Prepared<T>& prepared, i64 rows, int k, i64 row_bytes);

  Method method = Method::scan;
  const CentreFilter* filter = nullptr;
  i64 pitch = 0;         // Of the scores.
  i64 search_bytes = 0;  // For each row.
  i64 chunk_rows = 1;
};

// Sets the kernel's slots and capacity. If its memory must then not be empty, it makes `memory`.
template <class T>
LaunchShape plan_selection(const Queue& queue, SelectNearest<T>& kernel, int team_size,
                           Buffer<u8>& memory);

}  // namespace smalt::kmeans
