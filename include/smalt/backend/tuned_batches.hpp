// What a back end may offer in place of the portable kernels for batches of KMeans problems.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "kernels/kmeans/batch/iterate.hpp"
#include "kernels/kmeans/batch/seeding.hpp"
#include "smalt/buffer.hpp"

namespace smalt::kmeans {

// Of each problem.
struct BatchShape {
  i64 rows = 0;
  int columns = 0;
  int clusters = 0;
  DType dtype = DType::float32;  // In which kernels will find the rows, if they read narrow ones.

  // About the simple operations of comparing one row with every centre.
  i64 work_per_row() const { return i64{clusters} * (columns + 2) + 64; }
};

// A search that has launches of its own, in place of the step kSearch of IterateFits.
class BatchAssigner {
 public:
  virtual ~BatchAssigner() = default;
  // At most `running` of the fits have a pass left.
  virtual void assign(i64 running) = 0;
};

// A kernel of several steps. Its results must not depend on how many groups share a task.
struct SteppedKernel {
  const Kernel* kernel = nullptr;
  i64 scratch_bytes = 0;  // That a step needs.
  i64 scratch_room = 0;   // The most that a group can have without crowding out another.
  int groups_per_unit = 1;
};

template <class T>
struct BatchPlan {
  SteppedKernel seed;     // Takes GreedyArguments.
  SteppedKernel iterate;  // Takes IterateArguments.
  // Of greedy seeding: the rows of a span, and the fewest spans that keep a group busy.
  i64 seeding_span = 0;
  i64 seeding_spans_per_task = 1;
  bool keeps_measures = false;  // Whether seeding fills GreedyArguments::measured.
  Framing framing;
  i64 rows_per_task = 0;  // The fewest that keep a group's search busy.
  // If present, it is called once the fits have begun, and needs so much memory for each.
  std::function<std::unique_ptr<BatchAssigner>(const Queue&, const Fits<T>&, i64 count)> assigner;
  i64 assigner_bytes = 0;
  std::vector<const Kernel*> assigner_kernels;  // As Tuned::assigner_kernels.
  i32 most_crowding = 0;                        // See Fits.
  // Rows are packed as T, without gaps, unless these allow them to stay as they are stored. No
  // result may depend on that.
  bool reads_narrow_rows = false;
  bool reads_rows_with_gaps = false;
  // Beyond either of these a problem is quicker in a fit of its own. The work is that of one pass.
  i64 most_values = 1 << 22;
  i64 most_work = 1 << 23;
};

template <class T>
class TunedBatches {
 public:
  static constexpr const char* kName = is_same<T, float> ? "batches.float32" : "batches.float64";

  virtual ~TunedBatches() = default;
  // Changes what it can improve in the portable plan.
  virtual void improve(BatchPlan<T>& plan, const DeviceInfo& device,
                       const BatchShape& shape) const = 0;
};

// How many groups share each of `count` tasks that are made of `pieces` equal pieces, if `slots`
// groups run at once. Times are in pieces, and `start` is that of starting a group.
struct Sharing {
  static constexpr double kUsualStart = 0.25;

  i64 parts = 1;
  double time = 0;

  static Sharing of(i64 parts, i64 count, i64 pieces, i64 slots, double start = kUsualStart) {
    return {parts, static_cast<double>(ceil_div(count * parts, slots)) *
                       (static_cast<double>(ceil_div(pieces, parts)) + start)};
  }
  static Sharing quickest(i64 count, i64 pieces, i64 slots, double start = kUsualStart) {
    Sharing best = of(1, count, pieces, slots, start);
    for (i64 parts = 2; parts <= min(pieces, slots); ++parts) {
      const Sharing other = of(parts, count, pieces, slots, start);
      if (other.time < best.time) best = other;
    }
    return best;
  }
};

}  // namespace smalt::kmeans
