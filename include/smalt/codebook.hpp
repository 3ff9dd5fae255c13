// Exact nearest neighbours among a fixed set of centres. See docs/codebook.md.
#pragma once

#include <memory>
#include <optional>

#include "smalt/array.hpp"
#include "smalt/metric.hpp"

namespace smalt {

// Centres that are prepared once, on each device where they are used, and never change. Copies
// share that preparation, and any thread may use them.
//
// Rows are float64, float32, float16, bfloat16 or uint8, and there may be none. The work is in
// float64 if the rows, the centres, the weights or the distances are, and else in float32. It runs
// on `device`, which by default is the rows' own or the CPU, and on the rows' queue. Its memory is
// bounded however many rows there are.
class SMALT_API Codebook {
 public:
  using OptionalDevice = std::optional<Device>;

  // Copies the centres. Throws if one is not finite or, for the cosine metric, is all zeros.
  explicit Codebook(const ArrayRef& centres, Metric metric = Metric::euclidean);

  // Each row's k nearest centres, nearest first, with ties in the order of their indices. Both
  // results are rows x k: `indices` of int32 or int64, and `distances` of the work's type,
  // Euclidean or 1 - cos. A row that is not finite gets -1 and NaN. So if all three arrays are on a
  // device, the call need not wait for it.
  void search(const ArrayRef& rows, const ArrayRef& distances, const ArrayRef& indices,
              const OptionalDevice& device = {}) const;

  // These do as KMeans' members do: they are done when they return, and throw if a row is not
  // finite.
  void predict(const ArrayRef& rows, const ArrayRef& labels,
               const OptionalDevice& device = {}) const;
  void transform(const ArrayRef& rows, const ArrayRef& distances,
                 const OptionalDevice& device = {}) const;
  double score(const ArrayRef& rows, const std::optional<ArrayRef>& weights = {},
               const OptionalDevice& device = {}) const;

  // As they were given, but row-major, on the host, and widened to float32 at least.
  Matrix centres() const;
  Metric metric() const;
  // Whether a row-major host matrix has the shape, the type and the bits of centres().
  bool has_centres(const Matrix& other) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace smalt
