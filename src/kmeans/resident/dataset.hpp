// Rows and weights that are all on one device.
#pragma once

#include <optional>

#include "kmeans/algorithm/source.hpp"
#include "kmeans/resident/unit_rows.hpp"
#include "smalt/frontend/kmeans.hpp"

namespace smalt::kmeans {

Problem problem_of(const Input& input, int clusters);

// The length of the spans of so many rows. Chunks that keep it have the sums of the whole.
i64 span_length(const DeviceInfo& device, i64 rows);

// Reads rows of a host array where they lie, since a few do not repay an upload of all.
template <class T>
std::vector<T> read_rows(const Queue& queue, const ArrayRef& array, std::span<const i64> rows);
// The same, as the metric sees them. There are no weights unless the problem is weighted.
template <class T>
std::vector<T> read_rows(const Queue& queue, const Input& input, std::span<const i64> rows);
template <class T>
std::vector<T> read_weights(const Queue& queue, const Input& input, std::span<const i64> rows);

template <class T>
class Dataset final : public Source<T> {
 public:
  // Host arrays are uploaded on `copier`, so that `queue` can meanwhile finish earlier work. If
  // the two differ, the caller makes `queue` wait for the upload. A `span` of zero suits these
  // rows.
  Dataset(const Queue& queue, const Queue& copier, const Input& input, int clusters,
          const std::function<void()>& poll, i64 span = 0);

  Buffer<T> gather(std::span<const i64> indices) override;
  std::vector<ColumnStats<T>> survey(const SurveyOptions<T>& survey_options) override;
  RowCounts row_counts(int ceiling) override;
  // The origin is that of the first call that has one.
  void use(const Units<T>& units) override;
  std::vector<i64> draw(std::span<const double> uniforms, std::span<const i64> held) override;
  std::unique_ptr<GreedySeeding> greedy_seeding(std::vector<double> uniforms, i64 trials,
                                                bool unbounded) override;
  std::unique_ptr<PooledSeeding> pooled_seeding() override;
  std::unique_ptr<Labelling<T>> labelling() override;

  using Source<T>::queue;
  const Job<T>& job() const { return job_; }
  i64 rows() const { return job_.data.rows.rows; }
  int columns() const { return job_.data.columns(); }
  Spans spans() const { return {rows(), span_}; }
  // For the cosine metric, this and job() have the unit rows in place of the caller's.
  const Input& input() const { return input_; }
  const std::optional<UnitRows<T>>& unit_rows() const { return unit_rows_; }
  const Units<T>& units() const { return units_; }

  // With the scale that an arithmetic wants.
  Data<T> data(Bounded<T> /*arithmetic*/) const { return job_.data; }
  Data<T> data(Unbounded<T> /*arithmetic*/) const {
    return {job_.data.rows, job_.data.weights, units_.bulk_scale, 1};
  }

  const Tuned<T>* tuned() const { return queue().device().template tuned<Tuned<T>>(); }

  // The back end's kernel for a step, or else the portable one's needs.
  Substitute substitute(Step step) const;

  // Launches a kernel, or the back end's substitute for it, on `work` operations in `tasks` tasks.
  template <class Arguments>
  void launch(Arguments arguments, i64 tasks, i64 work, const Substitute& substitute = {}) const {
    const auto launch_slice = [&](i64 count) {
      LaunchShape shape = shape_for_tasks(job_.device(), count, work);
      shape.scratch_bytes = std::min(substitute.scratch_bytes, job_.device().scratchpad_bytes);
      queue().launch(substitute.kernel ? *substitute.kernel : kernel_of<Arguments>(), arguments,
                     shape);
    };
    if constexpr (requires { arguments.tasks; }) {
      constexpr i64 kQuickWork = i64{1} << 29;
      const i64 units = job_.device().compute_units;
      Slicer slicer(units, units * (kQuickWork / ceil_div(work, tasks) + 1));
      slicer.run(queue(), job_.poll, tasks, [&](i64 first, i64 count) {
        arguments.tasks = {first, first + count};
        launch_slice(count);
      });
    } else {
      launch_slice(tasks);
    }
  }

 private:
  RowCounts count_rows(int ceiling, View<u8> counted) const;
  Buffer<ColumnStats<T>> stats_of(const Matrix& matrix, View<const T> origin, T scale,
                                  View<const u8> counted) const;

  Input input_;
  i64 span_;
  Units<T> units_;
  StagedArray rows_;
  std::optional<StagedArray> weights_;
  std::optional<UnitRows<T>> unit_rows_;
  Job<T> job_;
  Buffer<T> origin_;
};

}  // namespace smalt::kmeans
