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

template <class T, class Scorer>
class VectorFilter final : public kmeans::CentreFilter {
 public:
  using Kernel = ScoreCentres<T, Scorer>;

  VectorFilter(const Queue& queue, const Centres<T>& centres, const Frame<T>& frame)
      : frame_(frame),
        blocks_(ceil_div(centres.count, Kernel::kBlock)),
        bound_(kmeans::FilterBound<float>::native(centres.columns)) {
    const DeviceInfo& device = queue.device().info();
    const int columns = centres.columns;
    const i64 padded = blocks_ * Kernel::kBlock;
    // Scores are float32, so float64 centres are narrowed, once they are in the frame.
    const Buffer<float> narrowed(queue, centres.values.size());
    for (i64 centre = 0; centre < centres.count; ++centre) {
      for (int column = 0; column < columns; ++column) {
        const i64 at = centre * columns + column;
        narrowed.data()[at] = static_cast<float>(frame(centres.values[at], column));
      }
    }
    const auto origin = Buffer<float>::zeros(queue, columns);
    const auto progress = Buffer<i32>::zeros(queue, kmeans::kProgressWords);
    const kmeans::Pass<float> pass{.centres = {narrowed.view(), centres.count, columns},
                                   .progress = progress.view()};
    packed_ = Buffer<float>(queue, padded * (columns + 1));
    queue.launch(
        kmeans::FrameCentres<float>{
            pass, {origin.view(), 1}, bound_.range, Scorer::kCentres, columns + 1, packed_.view()},
        shape_for_items(device, padded, columns));
    if constexpr (is_same<Scorer, IntegerScorer>) {
      const i64 runs = padded / Scorer::kCentres;
      Buffer<float> rounded(queue, runs * Scorer::run_size(columns));
      queue.launch(RoundCentres{progress.view(), columns, packed_.view(), rounded.view()},
                   shape_for_items(device, runs, Scorer::run_size(columns)));
      packed_ = std::move(rounded);
      bound_ = Scorer::bound(columns);
    }
  }

  void score(const Queue& queue, const Matrix& rows, Scores& scores) const override {
    scores.bound = bound_;
    scores.extremes = {bound_.range, bound_.range};
    const i64 panels = ceil_div(rows.rows, Kernel::kRows);
    const Split split(queue.device().info(), panels, blocks_, panels * packed_.size(),
                      Kernel::scratch_bytes(rows.columns));
    queue.launch(Kernel{rows, frame_, packed_.view(), blocks_, split.splits, scores}, split.shape);
  }

 private:
  Frame<T> frame_;
  i64 blocks_;
  kmeans::FilterBound<float> bound_;
  Buffer<float> packed_;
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

template <class T>
class VectorCodebook final : public kmeans::TunedCodebook<T> {
 public:
  // In cycles for a centre: a panel takes about one for each column, however few its rows are, and
  // VectorScan takes a seventh of that for each row, and a few more to finish each distance.
  bool prefers_filter(const DeviceInfo& device, const Centres<T>& centres,
                      i64 rows) const override {
    const i64 columns = centres.columns;
    return (columns < kLanes<T> || rows * (columns / 7 + 6) > columns + 10) &&
           kmeans::FilterBound<float>::native(columns).is_usable() &&
           ScoreCentres<T, IntegerScorer>::scratch_bytes(columns) <= device.scratchpad_bytes;
  }

  std::unique_ptr<kmeans::CentreFilter> filter(const Queue& queue, const Centres<T>& centres,
                                               const Frame<T>& frame) const override {
    if (IntegerScorer::repays(centres.columns, centres.count)) {
      return std::make_unique<VectorFilter<T, IntegerScorer>>(queue, centres, frame);
    }
    return std::make_unique<VectorFilter<T, NativeScorer<float>>>(queue, centres, frame);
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
  RegisterKernels<KernelList<ScoreCentres<T, NativeScorer<float>>, ScoreCentres<T, IntegerScorer>,
                             MeasureTable<T>, VectorScan<T>, LabelDirectly<T>>>
      kernels;
  backend::RegisterExtension<kmeans::TunedCodebook<T>, VectorCodebook<T>> extension;
};

const OfferCodebook<float> kFloat32Codebooks;
const OfferCodebook<double> kFloat64Codebooks;

}  // namespace
}  // namespace smalt::cpu
