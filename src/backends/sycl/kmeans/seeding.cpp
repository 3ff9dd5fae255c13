// Plans and launches the filter of pooled seeding.
#include "backends/sycl/kmeans/half_copies.hpp"
#include "backends/sycl/kmeans/marks.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_seeding.hpp"

namespace smalt::intel {
namespace {

class TiledMarker final : public kmeans::Marker {
 public:
  explicit TiledMarker(const kmeans::Job<float>& job)
      : job_(job),
        copies_(job, kmeans::kMostCandidates),
        slicer_(kmeans::pool_slicer(job, i64{1} << 32)) {}

  void mark(const kmeans::Marking& marking, i64 /*seeds*/) override {
    const Queue& queue = job_.queue;
    copies_.round_centres(marking.candidates);
    queue.fill(marking.marks.words.data(), 0, marking.marks.words.size() * i64{sizeof(u32)});
    slicer_.run(queue, job_.poll, marking.closest.size(), [&](i64 first, i64 count) {
      queue.launch(copies_.unit().kernel<TileMarks>(),
                   MarkingArguments{marking.slice(first, count), copies_.operands(first, count),
                                    copies_.bound(), job_.frame.scale},
                   {copies_.groups(), HalfOperands::kRows, HalfOperands::kScratchBytes});
    });
  }

 private:
  const kmeans::Job<float>& job_;
  HalfCopies<float> copies_;
  kmeans::Slicer slicer_;
};

class TiledSeeding final : public kmeans::TunedSeeding {
 public:
  std::unique_ptr<kmeans::Marker> marker(const kmeans::Job<float>& job) const override {
    return is_filtered(job.data.columns()) ? std::make_unique<TiledMarker>(job) : nullptr;
  }

  kmeans::Workspace workspace(const DeviceInfo& /*device*/, int columns,
                              int /*candidates*/) const override {
    return is_filtered(columns) ? HalfCopies<float>::workspace(columns, kmeans::kMostCandidates)
                                : kmeans::Workspace{};
  }
};

const backend::RegisterExtension<kmeans::TunedSeeding, TiledSeeding> kSeeding;

}  // namespace
}  // namespace smalt::intel
