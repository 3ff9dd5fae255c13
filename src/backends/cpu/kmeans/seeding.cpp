// Offers the CPU's tuned kernels for seeding.
#include "backends/cpu/kmeans/marks.hpp"
#include "backends/cpu/kmeans/trials.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/kmeans/seeding/unbounded.hpp"
#include "smalt/backend/tuned_seeding.hpp"

namespace smalt::cpu {
namespace {

template <class Scorer>
class VectorMarker final : public kmeans::Marker {
 public:
  using Mark = ScoreAndMark<Scorer>;

  explicit VectorMarker(const kmeans::Job<float>& job)
      : job_(job),
        running_(Buffer<i32>::zeros(job.queue, kmeans::kProgressWords)),
        slicer_(kmeans::pool_slicer(job, i64{1} << 33)) {}

  void mark(const kmeans::Marking& marking, i64 /*seeds*/) override {
    const int columns = job_.data.columns();
    const i64 runs = ceil_div(marking.candidates.count, Scorer::kCentres);
    auto bound = kmeans::FilterBound<float>::native(columns);
    Buffer<float> framed(job_.queue, runs * NativeScorer<float>::run_size(columns));
    const kmeans::Pass<float> pass{marking.data, marking.candidates, {}, {}, running_.view()};
    job_.queue.launch(kmeans::FrameCentres<float>{pass, job_.frame, bound.range, Scorer::kCentres,
                                                  columns + 1, framed.view()},
                      shape_for_items(job_.device(), runs * Scorer::kCentres, columns));
    if constexpr (is_same<Scorer, IntegerScorer>) {
      Buffer<float> rounded(job_.queue, runs * Scorer::run_size(columns));
      job_.queue.launch(RoundCentres{running_.view(), columns, framed.view(), rounded.view()},
                        shape_for_items(job_.device(), runs, Scorer::run_size(columns)));
      framed = std::move(rounded);
      bound = Scorer::bound(columns);
    }
    slicer_.run(job_.queue, job_.poll, marking.closest.size(), [&](i64 first, i64 count) {
      LaunchShape shape = kmeans::shape_for_tasks(
          job_.device(), ceil_div(count, Mark::kRowsPerTask), count * (runs + 2) * columns);
      shape.scratch_bytes = Mark::scratch_bytes(columns);
      job_.queue.launch(Mark{marking.slice(first, count), job_.frame, bound, framed.view()}, shape);
    });
  }

 private:
  const kmeans::Job<float>& job_;
  Buffer<i32> running_;  // The progress of a fit that never stops.
  kmeans::Slicer slicer_;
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
    constexpr int kFewestRounded = 12;
    const int columns = job.data.columns();
    if (!kmeans::FilterBound<float>::native(columns).is_usable()) return nullptr;
    if (multiplies_halves_quickly() && columns >= kFewestRounded &&
        columns <= IntegerScorer::kMostColumns) {
      return std::make_unique<VectorMarker<IntegerScorer>>(job);
    }
    return std::make_unique<VectorMarker<NativeScorer<float>>>(job);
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
};

const RegisterKernels<KernelList<ScoreAndMark<NativeScorer<float>>, ScoreAndMark<IntegerScorer>,
                                 kmeans::TryCandidates<Prefetching>, MeasureTrials<float>,
                                 MeasureTrials<double>, TryUnbounded<float>, TryUnbounded<double>>>
    kSeedingKernels;
const backend::RegisterExtension<kmeans::TunedSeeding, TunedSeeding> kSeeding;

}  // namespace
}  // namespace smalt::cpu
