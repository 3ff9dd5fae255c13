#include "kmeans/codebook/search.hpp"

#include "kernels/kmeans/distances.hpp"
#include "kmeans/algorithm/survey.hpp"
#include "kmeans/checks.hpp"
#include "kmeans/resident/sampler.hpp"
#include "kmeans/split/budget.hpp"
#include "smalt/graph.hpp"
#include "smalt/settings.hpp"

namespace smalt::kmeans {
namespace {

ArrayRef rows_of(const ArrayRef& array, i64 first, i64 count) {
  return {array.matrix.row_range(first, count), array.queue};
}

template <class T>
View<const u8> zero_rows(const Dataset<T>& chunk) {
  return chunk.unit_rows() ? chunk.unit_rows()->is_zero() : View<const u8>();
}

// The survey finds the value at fault, and throws. Some kernels flag huge finite values too.
template <class T>
void report_nonfinite(Dataset<T>& chunk) {
  const Survey<T> survey(chunk);
}

}  // namespace

template <class T>
i64 Search<T>::row_bytes(std::initializer_list<const ArrayRef*> results) const {
  const auto staged = [&](const ArrayRef* array) -> i64 {
    if (array == nullptr || array->queue || queue_.device().info().uses_host_memory) return 0;
    return array->matrix.columns * size_of(array->matrix.dtype);
  };
  i64 bytes = staged(&input_.rows);
  if (input_.metric == Metric::cosine) bytes += (input_.rows.matrix.columns + 2) * i64{sizeof(T)};
  for (const ArrayRef* result : results) bytes += staged(result);
  return bytes;
}

template <class T>
template <class Work>
void Search<T>::for_each_chunk(i64 length, i64 bytes_per_row, const Work& work) const {
  constexpr i64 kWorthPlanning = 4 << 20;
  const i64 rows = input_.rows.matrix.rows;
  const int clusters = prepared_.centres().count;
  const auto take = [&](i64 first, i64 most) {
    check_interrupt();
    Chunk chunk(queue_, queue_, input_.slice(first, std::min(most, rows - first)), clusters, {});
    work(chunk, first);
    return chunk.rows();
  };
  length = std::min(length, rows);
  if (length * bytes_per_row < kWorthPlanning && settings().kmeans_memory.get().empty()) {
    for (i64 done = 0; done < rows;) done += take(done, length);
    return;
  }
  ChunkPlan plan(queue_.device(), input_.slice(0, length),
                 {.work = dtype_of<T>, .clusters = clusters, .result_bytes = bytes_per_row});
  for (i64 done = 0; done < rows;) {
    done += plan.retrying([&] { return take(done, plan.chunks().length); },
                          [&] { queue_.synchronize(); });
  }
}

template <class T>
Query<T> Search<T>::query(const Chunk& chunk) const {
  const Data<T>& data = chunk.job().data;
  return {{data.rows, data.weights, prepared_.scale(), 1}, prepared_.centres()};
}

template <class T>
SearchKernel Search<T>::kernel(SearchStep step, const Chunk& chunk) const {
  const auto* tuned = queue_.device().template tuned<TunedCodebook<T>>();
  return tuned != nullptr ? tuned->kernel(step, chunk.job().data.rows) : SearchKernel{};
}

template <class T>
template <class Arguments>
void Search<T>::launch(const SearchKernel& tuned, const Arguments& arguments,
                       LaunchShape shape) const {
  queue_.launch(tuned.kernel != nullptr ? *tuned.kernel : kernel_of<Arguments>(), arguments, shape);
}

template <class T>
void Search<T>::nearest(const ArrayRef& indices, const std::optional<ArrayRef>& distances) const {
  const i64 bytes = row_bytes({&indices, distances ? &*distances : nullptr});
  const SearchPlan<T> plan(queue_.device(), prepared_, input_.rows.matrix.rows,
                           static_cast<int>(indices.matrix.columns), bytes);
  for_each_chunk(plan.chunk_rows, bytes + plan.search_bytes, [&](Chunk& chunk, i64 first) {
    const auto output = [&](const ArrayRef& array, const char* what) {
      return StagedArray::output(queue_, rows_of(array, first, chunk.rows()), what);
    };
    const StagedArray own_indices = output(indices, "indices");
    if (distances) {
      const StagedArray own_distances = output(*distances, "distances");
      find(plan, chunk, {own_indices.matrix(), own_distances.matrix()});
      own_distances.finish();
    } else {
      find_or_throw(plan, chunk, own_indices.matrix());
    }
    own_indices.finish();
  });
}

template <class T>
Total Search<T>::inertia() const {
  const DeviceInfo& device = queue_.device().info();
  const i64 bytes = row_bytes({input_.weights ? &*input_.weights : nullptr}) + i64{sizeof(i32)};
  const SearchPlan<T> plan(queue_.device(), prepared_, input_.rows.matrix.rows, 1, bytes);
  const Total scale = prepared_.scale();
  Total total = 0;
  for_each_chunk(plan.chunk_rows, bytes + plan.search_bytes, [&](Chunk& chunk, i64 /*first*/) {
    const Buffer<i32> labels(queue_, chunk.rows());
    find_or_throw(plan, chunk, labels.matrix(chunk.rows(), 1));
    const Buffer<Inertia<T>> sums(queue_, ceil_div(chunk.rows(), SumInertia<T>::kSpan));
    launch(kernel(SearchStep::sum_inertia, chunk),
           SumInertia<T>{query(chunk), labels.view(), sums.view()},
           shape_for_tasks(device, sums.size(), chunk.rows() * (chunk.columns() + 16)));
    for (const Inertia<T>& sum : sums.to_host()) {
      total += to_total(sum.ordinary) / scale / scale + to_total(sum.extreme);
    }
    if (!std::isfinite(total)) report_nonfinite(chunk);
  });
  return total;
}

template <class T>
void Search<T>::find(const SearchPlan<T>& plan, const Chunk& chunk, Results<T> results) const {
  results.is_zero = zero_rows(chunk);
  plan.method == Method::assign ? assign(chunk, results) : select(plan, chunk, results);
}

template <class T>
void Search<T>::find_or_throw(const SearchPlan<T>& plan, Chunk& chunk, const Matrix& labels) const {
  const auto flag = Buffer<i32>::zeros(queue_, 1);
  find(plan, chunk, {.indices = labels, .nonfinite_flag = flag.view()});
  if (flag.to_host()[0] != 0) report_nonfinite(chunk);
}

template <class T>
bool Search<T>::label(const Chunk& chunk, View<i32> labels, View<i32> nonfinite_flag) const {
  const Query<T> own = query(chunk);
  const auto* direct = queue_.device().template tuned<TunedCodebook<T>>();
  if (direct != nullptr && direct->label(queue_, own, labels, nonfinite_flag)) return true;

  Job<T> job = chunk.job();
  job.data = own.data;
  job.frame = prepared_.frame();
  job.earlier_copies = prepared_.earlier_copies();
  const Tuned<T>* tuned = chunk.tuned();
  const bool flags = tuned != nullptr && tuned->flags_nonfinite(job);
  if (flags) job.nonfinite_flag = nonfinite_flag;
  // An Assigner may look at the rows and plan by what it sees, so a graph has to run it anew.
  Recorder::repeat(queue_, [job, tuned, centres = own.centres, labels](const Queue& queue) {
    Job<T> current = job;
    current.queue = queue;
    queue.fill(labels.data(), 0xff, labels.size() * i64{sizeof(i32)});
    const auto progress = Buffer<i32>::zeros(queue, kProgressWords);
    std::unique_ptr<Assigner<T>> assigner = tuned != nullptr ? tuned->assigner(current) : nullptr;
    if (!assigner)
      assigner = std::make_unique<ExhaustiveAssigner<T>>(current, kernel_of<Assign<T>>());
    assigner->assign({current.data, centres, labels, {}, progress.view()});
  });
  return flags;
}

template <class T>
void Search<T>::assign(const Chunk& chunk, const Results<T>& results) const {
  const Query<T> own = query(chunk);
  const bool is_direct = results.indices.dtype == DType::int32 && results.indices.row_stride == 1;
  const Buffer<i32> copy(queue_, is_direct ? 0 : chunk.rows());
  const View<i32> labels = is_direct ? results.indices.template values<i32>() : copy.view();
  // With few centres, a second look at the rows would take as long as the first.
  const bool has_flagged = label(chunk, labels, results.nonfinite_flag);
  if (has_flagged && is_direct && !results.has_distances() && !results.is_cosine()) return;

  const SearchKernel report = kernel(SearchStep::report_labels, chunk);
  launch(report, ReportLabels<T>{own, labels, results},
         shape_for_items(queue_.device().info(), chunk.rows() * report.team_size,
                         chunk.columns() + 16));
}

template <class T>
void Search<T>::select(const SearchPlan<T>& plan, const Chunk& chunk,
                       const Results<T>& results) const {
  const i64 padded_rows = round_up(chunk.rows(), Scores::kRowPadding);
  const Buffer<float> values(queue_, padded_rows * plan.pitch);
  const Buffer<RowRounding> roundings(queue_, plan.filter != nullptr ? padded_rows : 0);
  SelectNearest<T> selection{query(chunk), {values.view(), plan.pitch, roundings.view()}, results};
  selection.earlier_copies = prepared_.earlier_copies();
  if (plan.method == Method::filter) {
    plan.filter->score(queue_, selection.data.rows, selection.scores);
  } else if (plan.method == Method::scan) {
    const SearchKernel tuned = kernel(SearchStep::scan, chunk);
    const Scan<T> scan{query(chunk), selection.scores};
    launch(tuned, scan,
           shape_for_items(queue_.device().info(),
                           scan.pairs() * tuned.team_size / (tuned.team_size == 1 ? 4 : 1),
                           chunk.columns() + 64));
  }
  const SearchKernel tuned = kernel(SearchStep::select_few, chunk);
  Buffer<u8> memory;
  const LaunchShape shape = plan_selection(queue_, selection, tuned.team_size, memory);
  launch(memory.size() == 0 ? tuned : kernel(SearchStep::select_many, chunk), selection, shape);
}

template <class T>
void Search<T>::transform(const ArrayRef& distances) const {
  constexpr i64 kQuickProductsPerUnit = 1 << 30;
  const Device device = queue_.device();
  const auto* tuned = device.tuned<TunedCodebook<T>>();
  const DistanceTable<T>* table = tuned != nullptr ? prepared_.distance_table(*tuned) : nullptr;
  const i64 bytes = row_bytes({&distances}) + 1;
  i64 length = kMostChunkBytes / bytes;
  if (table != nullptr) {
    length = std::min(length, device.info().compute_units * kQuickProductsPerUnit /
                                  prepared_.centres().values.size());
  }
  for_each_chunk(std::max<i64>(length, 1), bytes, [&](Chunk& chunk, i64 first) {
    const StagedArray out =
        StagedArray::output(queue_, rows_of(distances, first, chunk.rows()), "distances");
    if (table != nullptr) {
      const auto flag = Buffer<i32>::zeros(queue_, 1);
      table->measure(queue_, query(chunk), out.matrix(), flag.view());
      if (flag.to_host()[0] != 0) report_nonfinite(chunk);
    } else {
      transform_by_tiles(chunk, out.matrix());
    }
    if (const auto& unit = chunk.unit_rows()) unit->mend_distances(queue_, out.matrix());
    out.finish();
  });
  queue_.synchronize();
}

template <class T>
void Search<T>::transform_by_tiles(Chunk& chunk, const Matrix& distances) const {
  const std::vector<T>& centres = prepared_.host_centres();
  const bool is_in_range = Survey<T>(chunk, largest_of(centres)).bulk_scale_suits(centres);
  const Job<T>& job = chunk.job();
  const Data<T> data = chunk.data(Unbounded<T>{});
  const Buffer<T> packed = pack_points<T>(chunk, centres, data.scale);
  const Points<T> points{packed.view(), job.clusters, chunk.columns()};
  const Substitute tiles = chunk.substitute(Step::transform);
  row_slicer(job, i64{1} << 30).run(queue_, job.poll, chunk.rows(), [&](i64 first, i64 count) {
    Data<T> part = data;
    part.rows = part.rows.row_range(first, count);
    const Matrix own = distances.row_range(first, count);
    chunk.launch(Transform<T>{part, points, own}, ceil_div(count, 64), count * std::ssize(centres),
                 tiles);
    if (is_in_range) return;
    queue_.launch(MendDistances<T>{part, prepared_.centres(), own},
                  shape_for_items(job.device(), count * job.clusters, chunk.columns()));
  });
}

template class Search<float>;
template class Search<double>;

}  // namespace smalt::kmeans
