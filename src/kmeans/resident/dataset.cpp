#include "kmeans/resident/dataset.hpp"

#include "kmeans/resident/labelling.hpp"
#include "kmeans/resident/pool.hpp"
#include "kmeans/resident/sampler.hpp"

namespace smalt::kmeans {
namespace {

// A data frame's usual layout. Uploading it as it lies spares the host a slow repacking.
bool is_column_major(const ArrayRef& array) {
  return array.matrix.row_stride == 1 && array.matrix.column_stride > 1;
}

ArrayRef transposed(const ArrayRef& array) { return {array.matrix.transposed(), array.queue}; }

}  // namespace

Problem problem_of(const Input& input, int clusters) {
  const Matrix& rows = input.rows.matrix;
  const bool is_cosine = input.metric == Metric::cosine;
  return {rows.rows, static_cast<int>(rows.columns), clusters,
          is_cosine ? input.work() : rows.dtype, is_cosine || input.weights.has_value()};
}

i64 span_length(const DeviceInfo& device, i64 rows) {
  constexpr i64 kLongest = 4096;
  const i64 wanted = device.throughput.needs_many_members() ? 4096 : 512;
  return std::min(round_up(ceil_div(rows, wanted), 256), kLongest);
}

template <class T>
std::vector<T> read_rows(const Queue& queue, const ArrayRef& array, std::span<const i64> rows) {
  const Matrix& matrix = array.matrix;
  if (array.queue) {
    const Buffer<i64> indices(queue, rows);
    const Buffer<T> values(queue, indices.size() * matrix.columns);
    queue.launch(GatherRows<T>{matrix, indices.view(), values.view()},
                 shape_for_items(queue.device().info(), values.size()));
    return values.to_host();
  }
  std::vector<T> values;
  for (const i64 row : rows) {
    for (i64 column = 0; column < matrix.columns; ++column) {
      values.push_back(element<T>(matrix, row, column));
    }
  }
  return values;
}

template <class T>
std::vector<T> read_rows(const Queue& queue, const Input& input, std::span<const i64> rows) {
  std::vector<T> values = read_rows<T>(queue, input.rows, rows);
  if (input.metric == Metric::cosine) scale_to_unit_length<T>(values, input.rows.matrix.columns);
  return values;
}

template <class T>
std::vector<T> read_weights(const Queue& queue, const Input& input, std::span<const i64> rows) {
  constexpr i64 kValuesPerRead = 1 << 12;
  std::vector<T> weights;
  if (input.weights) weights = read_rows<T>(queue, *input.weights, rows);
  if (input.metric != Metric::cosine) return weights;
  weights.resize(rows.size(), 1);
  const i64 columns = input.rows.matrix.columns;
  const Spans reads{std::ssize(rows), std::max(ceil_div(kValuesPerRead, columns), kSampleRows)};
  for (i64 read = 0; read < reads.count(); ++read) {
    auto values =
        read_rows<T>(queue, input.rows, rows.subspan(reads.first(read), reads.size(read)));
    for (const i64 at : scale_to_unit_length<T>(values, columns))
      weights[reads.first(read) + at] = 0;
  }
  return weights;
}

template <class T>
Dataset<T>::Dataset(const Queue& queue, const Queue& copier, const Input& input, int clusters,
                    const std::function<void()>& poll, i64 span)
    : Source<T>(queue, problem_of(input, clusters), poll),
      input_(input),
      span_(span > 0 ? span : span_length(queue.device().info(), input.rows.matrix.rows)),
      rows_(StagedArray::input(
          copier, is_column_major(input.rows) ? transposed(input.rows) : input.rows, "X")),
      job_{queue,
           {is_column_major(input.rows) ? rows_.matrix().transposed() : rows_.matrix(), {}, 1, 1},
           {},
           clusters,
           this->poll()} {
  if (input.weights) {
    job_.data.weights =
        weights_.emplace(StagedArray::input(copier, *input.weights, "sample_weight")).matrix();
  }
  if (input.metric == Metric::cosine) {
    const UnitRows<T>& unit = unit_rows_.emplace(copier, job_.data);
    job_.data = {unit.rows(), unit.weights(), 1, 1};
    input_ = {{unit.rows(), queue}, ArrayRef{unit.weights(), queue}};
  }
}

template <class T>
Substitute Dataset<T>::substitute(Step step) const {
  Substitute found = tuned() ? tuned()->substitute(step, job_) : Substitute{};
  if (found.scratch_bytes == 0 && (step == Step::try_seeds || step == Step::transform)) {
    found.scratch_bytes = StagedTile<T>::kScratchBytes;
  }
  return found;
}

template <class T>
Buffer<T> Dataset<T>::gather(std::span<const i64> indices) {
  const Buffer<i64> on_device(queue(), indices);
  Buffer<T> gathered(queue(), on_device.size() * columns());
  queue().launch(GatherRows<T>{job_.data.rows, on_device.view(), gathered.view()},
                 shape_for_items(job_.device(), gathered.size()));
  return gathered;
}

template <class T>
void Dataset<T>::use(const Units<T>& units) {
  if (origin_.size() == 0) origin_ = Buffer<T>(queue(), units.origin);
  units_ = units;
  job_.frame = {origin_.view(), frame_scale(units.bulk_scale)};
  job_.data.scale = units.scale;
  job_.data.weight_scale = units.weight_scale;
}

template <class T>
std::vector<ColumnStats<T>> Dataset<T>::survey(const SurveyOptions<T>& survey_options) {
  const Buffer<T> origin(queue(), survey_options.origin);
  const Buffer<u8> counted(queue(),
                           survey_options.ceiling == SurveyOptions<T>::kAllRows ? 0 : rows());
  if (counted.size() > 0) count_rows(survey_options.ceiling, counted.view());
  std::vector<ColumnStats<T>> stats(columns() + 1);
  const auto download = [&](const Buffer<ColumnStats<T>>& found, i64 first) {
    queue().download(&stats[first], found.data(), found.bytes());
  };
  download(stats_of(job_.data.rows, origin.view(), survey_options.scale, counted.view()), 0);
  if (job_.data.weighted()) download(stats_of(job_.data.weights, origin.view(), 0, {}), columns());
  return stats;
}

template <class T>
RowCounts Dataset<T>::row_counts(int ceiling) {
  return count_rows(ceiling, Buffer<u8>(queue(), rows()).view());
}

template <class T>
RowCounts Dataset<T>::count_rows(int ceiling, View<u8> counted) const {
  const auto counts = Buffer<i64>::zeros(queue(), std::max(ceiling, 1));
  const Buffer<i64> examples(queue(), spans().count());
  launch(CountRows<T>{job_.data, spans(), ceiling, counted, counts.view(), examples.view()},
         spans().count(), rows() * columns());
  std::vector<i64> found = examples.to_host();
  std::erase(found, -1);
  return {counts.to_host(), thinned(found)};
}

template <class T>
Buffer<ColumnStats<T>> Dataset<T>::stats_of(const Matrix& matrix, View<const T> origin, T scale,
                                            View<const u8> counted) const {
  constexpr i64 kMostPartials = 1 << 18;
  constexpr i64 kRowsPerLane = 512;
  constexpr i64 kFanIn = 64;
  const i64 columns = matrix.columns;
  const i64 lanes = std::max<i64>(
      1, std::min(SurveyRows<T>::kSlotsPerTask / columns, matrix.rows / kRowsPerLane));
  const i64 most_spans = std::max<i64>(1, kMostPartials / (lanes * columns));
  const Spans spans{matrix.rows, std::max(ceil_div(matrix.rows, most_spans), lanes * kRowsPerLane)};
  Buffer<ColumnStats<T>> partial(queue(), spans.count() * lanes * columns);
  const SurveyRows<T> kernel{matrix, spans, lanes, origin, scale, counted, partial.view()};
  launch(kernel, kernel.task_count(), matrix.rows * columns);
  while (partial.size() > columns) {
    Buffer<ColumnStats<T>> folded(queue(), ceil_div(partial.size() / columns, kFanIn) * columns);
    queue().launch(ReduceStats<T>{partial.view(), folded.view()},
                   shape_for_items(job_.device(), folded.size(), kFanIn));
    partial = std::move(folded);
  }
  return partial;
}

template <class T>
std::vector<i64> Dataset<T>::draw(std::span<const double> uniforms, std::span<const i64> held) {
  return with_arithmetic<T>(units_.is_wide != 0, [&]<class Arithmetic>(Arithmetic /*type*/) {
    Sampler<T, Arithmetic> sampler(*this, 1);
    sampler.weigh(held);
    return sampler.draw(uniforms);
  });
}

template <class T>
std::unique_ptr<GreedySeeding> Dataset<T>::greedy_seeding(std::vector<double> uniforms, i64 trials,
                                                          bool unbounded) {
  if (unbounded)
    return std::make_unique<DeviceGreedySeeding<T, Unbounded<T>>>(*this, uniforms, trials);
  return std::make_unique<DeviceGreedySeeding<T, Bounded<T>>>(*this, uniforms, trials);
}

template <class T>
std::unique_ptr<PooledSeeding> Dataset<T>::pooled_seeding() {
  if constexpr (is_same<T, float>) return std::make_unique<DevicePooledSeeding>(*this);
  return nullptr;
}

template <class T>
std::unique_ptr<Labelling<T>> Dataset<T>::labelling() {
  return std::make_unique<DeviceLabelling<T>>(*this);
}

template std::vector<float> read_rows(const Queue&, const ArrayRef&, std::span<const i64>);
template std::vector<double> read_rows(const Queue&, const ArrayRef&, std::span<const i64>);
template std::vector<float> read_rows(const Queue&, const Input&, std::span<const i64>);
template std::vector<double> read_rows(const Queue&, const Input&, std::span<const i64>);
template std::vector<float> read_weights(const Queue&, const Input&, std::span<const i64>);
template std::vector<double> read_weights(const Queue&, const Input&, std::span<const i64>);
template class Dataset<float>;
template class Dataset<double>;

}  // namespace smalt::kmeans
