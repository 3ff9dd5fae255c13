// Offers the CPU's tuned Codebook kernels.
#include "backends/cpu/kmeans/codebook/label.hpp"
#include "backends/cpu/kmeans/codebook/scan.hpp"
#include "backends/cpu/kmeans/codebook/score.hpp"
#include "backends/cpu/kmeans/codebook/table.hpp"
#include "backends/cpu/kmeans/shortcuts.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kmeans/algorithm/regions.hpp"
#include "smalt/backend/tuned_codebook.hpp"
#include "smalt/backend/tuned_kmeans.hpp"
#include "smalt/graph.hpp"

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

  SMALT_PLANNING VectorFilter(const Queue& queue, const Centres<T>& centres, const Frame<T>& frame)
      : regions_(few_regions(queue, centres, frame)) {
    const int columns = centres.columns;
    const Scoring scoring =
        IntegerScorer::repays(columns, centres.count) ? Scoring::integer : Scoring::native;
    if (!regions_) frames_.push_back(frame);
    for (i64 at = 0; regions_ && at < std::ssize(regions_->origins); at += columns)
      frames_.push_back({{&regions_->origins[at], columns}, frame.scale});
    for (const Frame<T>& own : frames_)
      packed_.push_back(PackedCentres<float>::of(queue, scoring, centres, own, {}, Kernel::kBlock));
  }

  i64 bytes_per_row() const override { return regions_ ? 1 + sizeof(i32) : 0; }
  i64 row_sets() const override { return std::ssize(frames_); }

  // Each row has a threshold of its own, so any frame may serve for any row.
  SMALT_PLANNING void score(const Queue& queue, const Matrix& rows, Scores& scores) const override {
    scores.bound = packed_[0].filter.bound;
    scores.extremes = {scores.bound.range, scores.bound.range};
    // A replay could not sort the rows again.
    if (!regions_ || Recorder::current()) return score_in(0, queue, rows, {}, scores);
    const Buffer<u8> homes(queue, rows.rows);
    queue.launch(kmeans::FindRegions<T>{rows,
                                        {regions_->origins.data(), std::ssize(regions_->origins)},
                                        regions_->scale,
                                        regions_->reach(),
                                        homes.view()},
                 shape_for_items(queue.device().info(), rows.rows, rows.columns));
    const Buffer<i32> listed(queue, rows.rows);
    for (i64 region = 0; region < row_sets(); ++region) {
      i64 count = 0;
      for (i32 row = 0; row < rows.rows; ++row) {
        if (homes.data()[row] == region) listed.data()[count++] = row;
      }
      if (count > 0) score_in(region, queue, rows, listed.view().slice(0, count), scores);
    }
  }

 private:
  // Each region takes a copy of all the centres. Among many, a row's own has few to measure anyway.
  static std::optional<kmeans::Regions<T>> few_regions(const Queue& queue,
                                                       const Centres<T>& centres,
                                                       const Frame<T>& frame) {
    constexpr i64 kMostRegions = 8;
    constexpr i64 kFewestCentres = 256;
    constexpr i64 kMostValues = 1 << 24;
    if (centres.count < kFewestCentres) return std::nullopt;
    const Matrix points = Matrix::row_major(centres.values.data(), centres.count, centres.columns);
    auto found = kmeans::find_regions<T>({.queue = queue, .data = {points, {}, frame.scale, 1}});
    const i64 count = found ? std::ssize(found->origins) / centres.columns : 0;
    if (count > kMostRegions || count * centres.values.size() > kMostValues) return std::nullopt;
    return found;
  }

  void score_in(i64 region, const Queue& queue, const Matrix& rows, View<const i32> listed,
                const Scores& scores) const {
    const Filter<float>& filter = packed_[region].filter;
    Kernel kernel{rows, frames_[region], filter, ceil_div(filter.count, Kernel::kBlock),
                  1,    scores,          listed};
    const i64 panels = kernel.panels().count();
    const Split split(queue.device().info(), panels, kernel.blocks, panels * filter.centres.size(),
                      Kernel::Rows::scratch_bytes(rows.columns));
    kernel.splits = split.splits;
    queue.launch(kernel_for<Kernel>(filter.scoring), kernel, split.shape);
  }

  std::optional<kmeans::Regions<T>> regions_;
  std::vector<Frame<T>> frames_;
  std::vector<PackedCentres<float>> packed_;  // In each frame.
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
  // It has the remedies for ties and far groups, and packing the centres is soon a small part of
  // it.
  bool prefers_assigner(const DeviceInfo& device, const Centres<T>& centres,
                        i64 rows) const override {
    constexpr i64 kFewestRows = 256;
    constexpr i64 kRowsPerUnit = 64;
    if (rows >= std::max(kFewestRows, kRowsPerUnit * device.compute_units)) return true;
    return seem_sparse(centres) ||
           (rows >= PairTile<T>::kThree && has_few_long_centres<T>(centres.columns, centres.count));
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
