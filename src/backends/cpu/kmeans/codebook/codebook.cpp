// Offers the CPU's tuned Codebook kernels.
#include "backends/cpu/kmeans/codebook/label.hpp"
#include "backends/cpu/kmeans/codebook/scan.hpp"
#include "backends/cpu/kmeans/codebook/score.hpp"
#include "backends/cpu/kmeans/codebook/table.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "smalt/backend/tuned_codebook.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::cpu {
namespace {

using kmeans::Centres;
using kmeans::Frame;
using kmeans::Scores;

// Cuts the centres into ranges if `tasks` of rows are too few for the threads.
struct Split {
  Split(const DeviceInfo& device, i64 tasks, i64 most_splits, i64 work, i64 scratch_bytes)
      : shape(kmeans::shape_for_tasks(device, tasks * most_splits, work)) {
    splits = tasks < device.compute_units ? ceil_div(shape.groups, tasks) : 1;
    shape.groups = std::min(shape.groups, tasks * splits);
    shape.scratch_bytes = scratch_bytes;
  }

  LaunchShape shape;
  i64 splits;
};

template <class T>
class VectorFilter final : public kmeans::CentreFilter {
 public:
  using Kernel = ScoreCentres<T>;

  VectorFilter(const Queue& queue, const Centres<T>& centres, const Frame<T>& frame)
      : frame_(frame),
        packed_(PackedCentres<float>::of(queue,
                                         IntegerScorer::repays(centres.columns, centres.count)
                                             ? Scoring::integer
                                             : Scoring::native,
                                         centres, frame, {}, Kernel::kBlock)) {}

  void score(const Queue& queue, const Matrix& rows, Scores& scores) const override {
    const Filter<float>& filter = packed_.filter;
    scores.bound = filter.bound;
    scores.extremes = {filter.bound.range, filter.bound.range};
    const i64 panels = ceil_div(rows.rows, Kernel::kRows);
    const i64 blocks = ceil_div(filter.count, Kernel::kBlock);
    const Split split(queue.device().info(), panels, blocks, panels * filter.centres.size(),
                      Kernel::Rows::scratch_bytes(rows.columns));
    queue.launch(kernel_for<Kernel>(filter.scoring),
                 Kernel{rows, frame_, filter, blocks, split.splits, scores}, split.shape);
  }

 private:
  Frame<T> frame_;
  PackedCentres<float> packed_;
};

template <class T>
class VectorTable final : public kmeans::DistanceTable<T> {
 public:
  using Kernel = MeasureTable<T>;

  VectorTable(const Queue& queue, const Centres<T>& centres, T scale)
      : packed_(queue, i64{round_up(centres.count, Kernel::kCentres)} * centres.columns) {
    T* to = packed_.data();
    for (int first = 0; first < centres.count; first += Kernel::kCentres) {
      for (int column = 0; column < centres.columns; ++column) {
        for (int i = 0; i < Kernel::kCentres; ++i) {
          *to++ = centres[min(first + i, centres.count - 1)](column) * scale;
        }
      }
    }
  }

  void measure(const Queue& queue, const kmeans::Query<T>& query, const Matrix& distances,
               View<i32> nonfinite_flag) const override {
    const Matrix& rows = query.data.rows;
    const Split split(queue.device().info(), ceil_div(rows.rows, Kernel::kStagedRows),
                      ceil_div(query.centres.count, Kernel::kCentres),
                      ceil_div(rows.rows, Kernel::kRows) * (packed_.size() + 256),
                      Kernel::scratch_bytes(rows.columns));
    queue.launch(Kernel{query, packed_.view(), split.splits, distances, nonfinite_flag},
                 split.shape);
  }

 private:
  Buffer<T> packed_;
};

// Judges by the first and the last centre. A row may tie with all those that it shares no column
// with.
template <class T>
bool seem_sparse(const Centres<T>& centres) {
  const T* const first = centres[0].coordinates.data();
  const T* const last = centres[centres.count - 1].coordinates.data();
  int differences = 0;
  for (int column = 0; column < centres.columns; ++column)
    differences += first[column] != last[column] ? 1 : 0;
  return differences > 0 && 8 * differences < centres.columns;
}

template <class T>
class VectorCodebook final : public kmeans::TunedCodebook<T> {
 public:
  // It has the remedies for ties and far groups, and packing the centres is soon a small part of
  // it.
  bool prefers_assigner(const DeviceInfo& device, const Centres<T>& centres,
                        i64 rows) const override {
    constexpr i64 kFewestRows = 256;
    constexpr i64 kRowsPerUnit = 64;
    if (rows >= std::max(kFewestRows, kRowsPerUnit * device.compute_units)) return true;
    return rows >= PairTile<T>::kThree &&
           (has_few_long_centres<T>(centres.columns, centres.count) || seem_sparse(centres));
  }

  // In cycles for a centre: a panel takes about one for each column, however few its rows are, and
  // VectorScan takes a seventh of that for each row, and a few more to finish each distance.
  bool prefers_filter(const DeviceInfo& device, const Centres<T>& centres,
                      i64 rows) const override {
    const i64 columns = centres.columns;
    return (columns < kLanes<T> || rows * (columns / 7 + 6) > columns + 10) &&
           NativeScorer<float>::bound(columns).is_usable() &&
           ScoreCentres<T>::Rows::scratch_bytes(columns) <= device.scratchpad_bytes;
  }

  std::unique_ptr<kmeans::CentreFilter> filter(const Queue& queue, const Centres<T>& centres,
                                               const Frame<T>& frame) const override {
    return std::make_unique<VectorFilter<T>>(queue, centres, frame);
  }

  std::unique_ptr<kmeans::DistanceTable<T>> distance_table(const Queue& queue,
                                                           const Centres<T>& centres,
                                                           T scale) const override {
    if (MeasureTable<T>::scratch_bytes(centres.columns) > queue.device().info().scratchpad_bytes)
      return nullptr;
    return std::make_unique<VectorTable<T>>(queue, centres, scale);
  }

  bool label(const Queue& queue, const kmeans::Query<T>& query, View<i32> labels,
             View<i32> nonfinite_flag) const override {
    constexpr i64 kMostOperations = 160;  // For a row.
    using Kernel = LabelDirectly<T>;
    const i64 operations = query.centres.count * (query.data.rows.columns + 2);
    if (query.data.columns() > Kernel::kMostColumns || operations > kMostOperations) return false;
    queue.launch(Kernel{query, labels, nonfinite_flag},
                 shape_for_items(queue.device().info(), ceil_div(labels.size(), Kernel::kRows),
                                 Kernel::kRows * (operations / kLanes<T> + 4)));
    return true;
  }

  kmeans::SearchKernel kernel(kmeans::SearchStep step, const Matrix& rows) const override {
    if (step != kmeans::SearchStep::scan || rows.columns < kLanes<T>) return {};
    return {&kernel_of<VectorScan<T>>()};
  }
};

template <class T>
struct OfferCodebook {
  RegisterKernels<KernelList<ScoreCentres<T>, MeasureTable<T>, VectorScan<T>, LabelDirectly<T>>>
      kernels;
  backend::RegisterExtension<kmeans::TunedCodebook<T>, VectorCodebook<T>> extension;
};

const OfferCodebook<float> kFloat32Codebooks;
const OfferCodebook<double> kFloat64Codebooks;

}  // namespace
}  // namespace smalt::cpu
