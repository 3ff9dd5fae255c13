// A call's rows and weights, on the device, checked and surveyed.
#pragma once

#include <optional>
#include <vector>

#include "kernels/kmeans/survey.hpp"
#include "kmeans/tuned.hpp"
#include "smalt/array.hpp"

namespace smalt::kmeans {

template <class T>
class Dataset {
 public:
  // Throws if a value is not finite. Distances to points as large as `reach` will not overflow.
  Dataset(const Queue& queue, const ArrayRef& rows, const std::optional<ArrayRef>& weights,
          int clusters, T reach, const std::function<void()>& poll);

  const Job<T>& job() const { return job_; }
  const Queue& queue() const { return job_.queue; }
  i64 rows() const { return job_.data.rows.rows; }
  int columns() const { return job_.data.columns(); }
  Spans spans() const;
  bool has_negative_weight() const { return weight_facts_.lowest < 0; }

  // The mean of the columns' variances, in the units of distance().
  double mean_variance() const { return mean_variance_; }
  // From those units to the caller's.
  double unscaled(double square) const;

  // The sums' format, which depends on the columns' ranges alone.
  struct SumsFormat {
    std::vector<i32> bottoms;
    int depth;
  };
  SumsFormat sums_format() const;

  Buffer<T> gather(std::span<const i64> indices) const;

  const Tuned<T>* tuned() const { return queue().device().template tuned<Tuned<T>>(); }

  // The back end's kernel for a step, or else the portable one's needs.
  Substitute substitute(Step step) const;

  // Launches a kernel, or the back end's substitute for it, on `work` operations in `tasks` tasks.
  template <class Arguments>
  void launch(const Arguments& arguments, i64 tasks, i64 work, Substitute substitute = {}) const {
    LaunchShape shape = shape_for_tasks(job_.device(), tasks, work);
    shape.scratch_bytes = std::min(substitute.scratch_bytes, job_.device().scratchpad_bytes);
    queue().launch(substitute.kernel ? *substitute.kernel : kernel_of<Arguments>(), arguments,
                   shape);
  }

 private:
  std::vector<ColumnFacts<T>> survey(const Matrix& matrix, View<const T> origin, T scale,
                                     const char* what) const;
  void survey_rows(T reach);
  void survey_weights();

  StagedArray rows_;
  std::optional<StagedArray> weights_;
  Job<T> job_;
  Buffer<T> origin_;
  std::vector<ColumnFacts<T>> facts_;
  ColumnFacts<T> weight_facts_{};
  double mean_variance_ = 0;
};

template <class T>
double to_double(Wide<T> value) {
  return double{value.high} + double{value.low};
}

}  // namespace smalt::kmeans
