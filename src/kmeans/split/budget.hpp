// How many rows a device can take at once.
#pragma once

#include "kmeans/resident/dataset.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {

// How many bytes more than Smalt now uses would be within the budget.
i64 spare_memory(Device device);

// What a call's memory depends on, besides its input.
struct Demands {
  DType work = DType::float32;
  i64 clusters = 0;
  i64 trials = 0;        // Of k-means++.
  i64 result_bytes = 0;  // For each row, if the device must hold them.
  // These two follow from the values, and are known after the survey.
  int depth = Sums::kUsualDepth;
  bool is_wide = false;

  bool operator==(const Demands&) const = default;
};

// An upper bound on the device memory of a call.
struct Footprint {
  Footprint(Device device, const Input& input, const Demands& demands);

  i64 bytes(i64 rows) const { return fixed + rows * (copy_per_row + work_per_row); }

  i64 fixed = 0;
  i64 copy_per_row = 0;  // Of arrays that the device cannot use in place, and of unit rows.
  i64 work_per_row = 0;
};

// One chunk if all the rows fit in the budget; else equal chunks, small enough that the next one's
// copy fits too. Throws if SMALT_KMEANS_MEMORY is too small for that.
class ChunkPlan {
 public:
  ChunkPlan(Device device, Input input, const Demands& demands);

  const Spans& chunks() const { return chunks_; }
  const Demands& demands() const { return demands_; }
  i64 bytes() const { return Footprint(device_, input_, demands_).bytes(chunks_.length); }

  // Plans for values that need more than usual, in the same budget. Tells whether the chunks
  // changed.
  bool provide_for(int depth, bool is_wide);

  // Returns work(). Others can take memory at any time, so after a failed allocation it calls
  // let_go(), and tries again with smaller chunks for as long as there are any.
  template <class Work, class LetGo>
  auto retrying(const Work& work, const LetGo& let_go) {
    while (true) {
      try {
        return work();
      } catch (const OutOfMemory&) {
        let_go();
        if (!shrink()) throw;
      }
    }
  }

 private:
  void plan();
  bool shrink();
  void cut(i64 most_rows);

  Device device_;
  Input input_;
  Demands demands_;
  std::optional<i64> budget_;
  Spans chunks_;
};

// Returns a device's idle memory when a call ends, however it ends.
class TrimOnExit {
 public:
  explicit TrimOnExit(Device device) : device_(device) {}
  TrimOnExit(const TrimOnExit&) = delete;
  TrimOnExit& operator=(const TrimOnExit&) = delete;
  ~TrimOnExit() { device_.trim_cached_memory(); }

 private:
  Device device_;
};

}  // namespace smalt::kmeans
