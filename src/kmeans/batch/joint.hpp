// Fitting small problems together, in launches that they share.
#pragma once

#include "kernels/kmeans/batch/survey.hpp"
#include "kmeans/batch/packed.hpp"
#include "smalt/backend/tuned_batches.hpp"

namespace smalt::kmeans {

struct JointResult {
  double inertia = 0;
  i64 iterations = 0;  // Zero for a problem that needs a fit of its own. It has no other results.
};

template <class T>
class JointFits {
 public:
  // Nothing if the problems are better fitted one by one. That depends on the shape and the
  // options, and never on the count, so a problem's bits do not depend on its batch. Here the
  // initial centres, if there are any, are those of each start in turn.
  static std::optional<JointFits> plan(const Queue& queue, const KMeansProblems& problems,
                                       const KMeansOptions& options);

  // How many of the problems run() should be given at a time.
  i64 slice_length() const { return slice_length_; }

  // The arrays are on the device, with a part for each problem.
  std::vector<JointResult> run(const KMeansProblems& slice, View<T> centres,
                               View<i32> labels) const;

 private:
  JointFits(Queue queue, const BatchShape& shape, const KMeansOptions& options);

  // The kernels' arguments, with their arenas laid out, and as yet without arrays.
  SurveyProblems<T> survey_layout(bool is_weighted) const;
  GreedyArguments<T> greedy_layout() const;
  IterateArguments<T> iterate_layout(int depth) const;
  void choose_kernels();
  Tolerated tolerated() const;
  bool reads_in_place(const KMeansProblems& problems) const;
  // Upper bounds.
  i64 bytes_per_start(int depth) const;
  i64 bytes_per_problem(const KMeansProblems& problems, int depth) const;

  void compile_kernels(bool has_centres) const;
  void survey(const Problems<T>& problems, View<const T> given) const;
  void seed_greedily(const Problems<T>& problems, View<T> centres) const;
  void seed_at_random(const Problems<T>& problems, View<T> centres) const;
  void iterate(const Problems<T>& problems, int depth, View<const T> initial,
               const Outcomes<T>& outcomes) const;

  Buffer<Wide<T>> uniforms(i64 count) const;
  void poll() const;

  Queue queue_;
  BatchShape shape_;
  const KMeansOptions& options_;
  Spans spans_;
  BatchPlan<T> plan_;
  i64 slice_length_ = 1;
};

}  // namespace smalt::kmeans
