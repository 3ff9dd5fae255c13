// Offers the CPU's tuned kernels for seeding.
#include "backends/cpu/kmeans/marks.hpp"
#include "backends/cpu/kmeans/trial_marks.hpp"
#include "backends/cpu/kmeans/trials.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/kmeans/seeding/unbounded.hpp"
#include "smalt/backend/tuned_seeding.hpp"

namespace smalt::cpu {
namespace {

Scoring marking_scoring(const DeviceInfo& device, int columns) {
  if (TileScorer::serves(device, columns)) return Scoring::tiles;
  constexpr int kFewestRounded = 12;
  const bool rounds = multiplies_halves_quickly() && columns >= kFewestRounded &&
                      columns <= IntegerScorer::kMostColumns;
  return rounds ? Scoring::integer : Scoring::native;
}

class VectorMarker final : public kmeans::Marker {
 public:
  explicit VectorMarker(const kmeans::Job<float>& job)
      : job_(job), slicer_(kmeans::pool_slicer(job, i64{1} << 33)) {}

  void mark(const kmeans::Marking& marking, i64 /*seeds*/) override {
    const int columns = job_.data.columns();
    const Scoring scoring = marking_scoring(job_.device(), columns);
    const auto packed =
        PackedCentres<float>::of(job_.queue, scoring, marking.candidates, job_.frame);
    slicer_.run(job_.queue, job_.poll, marking.closest.size(), [&](i64 first, i64 count) {
      LaunchShape shape =
          kmeans::shape_for_tasks(job_.device(), ceil_div(count, ScoreAndMark::kRowsPerTask),
                                  count * (packed.filter.runs() + 2) * columns);
      shape.scratch_bytes = ScoreAndMark::Rows::scratch_bytes(columns);
      job_.queue.launch(kernel_for<ScoreAndMark>(scoring),
                        ScoreAndMark{marking.slice(first, count), job_.frame, packed.filter},
                        shape);
    });
  }

 private:
  const kmeans::Job<float>& job_;
  kmeans::Slicer slicer_;
};

template <class T>
class VectorTrialMarker final : public kmeans::TrialMarker<T> {
 public:
  SMALT_PLANNING explicit VectorTrialMarker(const kmeans::Job<T>& job)
      : job_(job),
        panels_{job.data.rows.rows, RoundedRows::kRows},
        headers_(job.queue, panels_.count()),
        words_(job.queue, panels_.count() * RoundedRows::panel_words(job.data.columns())) {
    LaunchShape shape = shape_for_panels();
    shape.scratch_bytes = RoundPanels<T>::scratch_bytes(job.data.columns());
    job.queue.launch(RoundPanels<T>{job.data.rows, job.frame, rounded()}, shape);
  }

  static std::unique_ptr<kmeans::TrialMarker<T>> if_it_repays(const kmeans::Job<T>& job, i64 room) {
    constexpr i64 kFewestColumns = 192 / sizeof(T);
    constexpr i64 kFewestRows = 256;  // That repay rounding the points.
    const Matrix& rows = job.data.rows;
    const bool repays = multiplies_halves_quickly() && rows.rows >= kFewestRows &&
                        rows.columns >= kFewestColumns &&
                        rows.columns <= IntegerScorer::kMostColumns;
    const i64 panel_bytes = i64{sizeof(RoundedRows::Header)} +
                            RoundedRows::panel_words(rows.columns) * i64{sizeof(float)};
    if (!repays || ceil_div(rows.rows, RoundedRows::kRows) * panel_bytes > room) return nullptr;
    return std::make_unique<VectorTrialMarker>(job);
  }

  SMALT_PLANNING i64 mark(const kmeans::Points<T>& points, View<const T> closest,
                          View<u8> marks) override {
    const Buffer<T> unscaled(job_.queue, unpacked_size(points.count, points.columns));
    const T unscale = 1 / job_.data.scale;
    unpack(points, unscale, unscaled.data());
    const auto packed = PackedCentres<float>::of<T>(
        job_.queue, Scoring::integer, {unscaled.view(), points.count, points.columns}, job_.frame);
    const LaunchShape shape = shape_for_panels();
    std::vector<i64> counts(shape.groups);
    job_.queue.launch(FilterTrials<T>{rounded(),
                                      packed.filter,
                                      closest,
                                      job_.frame.scale * unscale,
                                      marks,
                                      {counts.data(), shape.groups}},
                      shape);
    return std::reduce(counts.begin(), counts.end());
  }

 private:
  RoundedRows rounded() const {
    return {panels_, job_.data.columns(), headers_.view(), words_.view()};
  }
  LaunchShape shape_for_panels() const {
    return kmeans::shape_for_tasks(job_.device(), panels_.count(), words_.size());
  }

  const kmeans::Job<T>& job_;
  kmeans::Spans panels_;
  Buffer<RoundedRows::Header> headers_;
  Buffer<float> words_;
};

// The rows that a round measures lie far apart, where the hardware's prefetcher does not look.
struct Prefetching : kmeans::Solo {
  static constexpr int kAhead = 4;

  static SMALT_INLINE void prefetch(const Matrix& rows, i64 row) {
    constexpr i64 kMostColumns = 512;
    RowPrefetcher(rows.column_range(0, min(rows.columns, kMostColumns)))(row);
  }
};

template <class T>
using TryUnbounded = kmeans::TrySeedsUnbounded<T, PanelTile<T>>;

class TunedSeeding final : public kmeans::TunedSeeding {
 public:
  std::unique_ptr<kmeans::Marker> marker(const kmeans::Job<float>& job) const override {
    if (!NativeScorer<float>::bound(job.data.columns()).is_usable()) return nullptr;
    return std::make_unique<VectorMarker>(job);
  }

  kmeans::Workspace workspace(const DeviceInfo& /*device*/, int columns,
                              int candidates) const override {
    const i64 runs = round_up(candidates, kTileSide) / ScoreAndMark::kCentres;
    return {runs * NativeScorer<float>::run_size(columns) * i64{sizeof(float)}, 0};
  }

  kmeans::MeasuringKernels measuring_kernels(int /*columns*/) const override {
    return {.try_candidates = &kernel_of<kmeans::TryCandidates<Prefetching>>()};
  }

  kmeans::Substitute measure_trials(DType work, i64 columns, i64 points) const override {
    if (work == DType::float64) {
      return {&kernel_of<MeasureTrials<double>>(),
              MeasureTrials<double>::scratch_bytes(columns, points)};
    }
    return {&kernel_of<MeasureTrials<float>>(),
            MeasureTrials<float>::scratch_bytes(columns, points)};
  }

  kmeans::Substitute try_unbounded(DType work, i64 columns) const override {
    if (work == DType::float64)
      return {&kernel_of<TryUnbounded<double>>(), PanelTile<double>::scratch_bytes(columns)};
    return {&kernel_of<TryUnbounded<float>>(), PanelTile<float>::scratch_bytes(columns)};
  }

  std::unique_ptr<kmeans::TrialMarker<float>> trial_marker(const kmeans::Job<float>& job,
                                                           i64 room) const override {
    return VectorTrialMarker<float>::if_it_repays(job, room);
  }
  std::unique_ptr<kmeans::TrialMarker<double>> trial_marker(const kmeans::Job<double>& job,
                                                            i64 room) const override {
    return VectorTrialMarker<double>::if_it_repays(job, room);
  }
};

const RegisterKernels<
    KernelList<ScoreAndMark, RoundPanels<float>, RoundPanels<double>, FilterTrials<float>,
               FilterTrials<double>, kmeans::TryCandidates<Prefetching>, MeasureTrials<float>,
               MeasureTrials<double>, TryUnbounded<float>, TryUnbounded<double>>>
    kSeedingKernels;
const backend::RegisterExtension<kmeans::TunedSeeding, TunedSeeding> kSeeding;

}  // namespace
}  // namespace smalt::cpu
