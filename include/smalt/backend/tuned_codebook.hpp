// What a back end may offer to make a Codebook's searches faster. Those of many rows for one centre
// each use its tuned_kmeans.hpp too.
#pragma once

#include <memory>

#include "kernels/kmeans/codebook/select.hpp"
#include "smalt/buffer.hpp"

namespace smalt::kmeans {

// Centres that have been rounded and packed for a GEMM. Any thread may use it, on any queue.
class CentreFilter {
 public:
  virtual ~CentreFilter() = default;

  // Of the device memory that score() takes for itself.
  virtual i64 bytes_per_row() const { return 0; }
  // Of the sets into which score() sorts the rows. Each should fill the filter's tiles.
  virtual i64 row_sets() const { return 1; }
  // Fills the values and the roundings, and sets the bound and the extremes that go with them.
  virtual void score(const Queue& queue, const Matrix& rows, Scores& scores) const = 0;
};

// Centres that have been packed for measuring each from every row, and may be used likewise.
template <class T>
class DistanceTable {
 public:
  virtual ~DistanceTable() = default;

  // Does as Transform and MendDistances do, and sets the flag for a row that is not finite.
  virtual void measure(const Queue& queue, const Query<T>& query, const Matrix& distances,
                       View<i32> nonfinite_flag) const = 0;
};

// The portable kernels of these names can be replaced by ones that take the same arguments.
// SelectNearest has two steps: for lists that fit in the scratchpad, and for those that do not.
enum class SearchStep : u8 { scan, select_few, select_many, report_labels, sum_inertia };

struct SearchKernel {
  const Kernel* kernel = nullptr;
  // The same for the steps that report distances, so that one has the same bits in each.
  int team_size = 1;
};

// A null or negative answer leaves that step to the portable kernel.
template <class T>
class TunedCodebook {
 public:
  static constexpr const char* kName = is_same<T, float> ? "codebook.float32" : "codebook.float64";

  virtual ~TunedCodebook() = default;

  // Whether an Assigner should label even so few rows.
  virtual bool prefers_assigner(const DeviceInfo& /*device*/, const Centres<T>& /*centres*/,
                                i64 /*rows*/) const {
    return false;
  }
  // Whether a filter would score so many rows sooner than Scan.
  virtual bool prefers_filter(const DeviceInfo& device, const Centres<T>& centres,
                              i64 rows) const = 0;
  // These two results are ready when they are returned. The arguments' memory outlives them.
  virtual std::unique_ptr<CentreFilter> filter(const Queue& queue, const Centres<T>& centres,
                                               const Frame<T>& frame) const = 0;
  // For queries whose data has this scale.
  virtual std::unique_ptr<DistanceTable<T>> distance_table(const Queue& /*queue*/,
                                                           const Centres<T>& /*centres*/,
                                                           T /*scale*/) const {
    return nullptr;
  }
  // Does as an Assigner does without sums, and heeds the flag as a Job's. For centres that it has
  // no quicker way for, it returns false and launches nothing.
  virtual bool label(const Queue& /*queue*/, const Query<T>& /*query*/, View<i32> /*labels*/,
                     View<i32> /*nonfinite_flag*/) const {
    return false;
  }
  virtual SearchKernel kernel(SearchStep /*step*/, const Matrix& /*rows*/) const { return {}; }
};

}  // namespace smalt::kmeans
