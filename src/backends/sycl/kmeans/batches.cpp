// Plans and launches the search for a batch of KMeans problems.
#include "backends/sycl/kmeans/batch.hpp"
#include "backends/sycl/kmeans/half_copies.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_batches.hpp"

namespace smalt::intel {
namespace {

template <class T>
TiledFits<T> lay_out_fits(i64 rows, int columns, int clusters) {
  constexpr i64 kLineBytes = 64;  // To which joint_matrix wants its operands aligned.
  TiledFits<T> layout{.depth = kmeans::half_columns(columns)};
  const i64 blocks = layout.depth / kmeans::HalfBlock::kColumns;
  kmeans::Arena& arena = layout.arena;
  arena.add(layout.rows, in_whole_tiles(rows) * blocks);
  arena.add(layout.centres, in_whole_tiles(clusters) * blocks);
  arena.add(layout.pairs, in_whole_tiles(clusters) * layout.depth);
  arena.add(layout.roundings, in_whole_tiles(rows));
  arena.add(layout.extremes, 2);
  // The lists have equal room, which can be up to twice what their rows could need.
  arena.add(layout.entries, 2 * in_whole_tiles(rows) * Shortlist::kWords);
  arena.add(layout.lengths, ceil_div(rows, HalfOperands::kRows));
  arena.bytes = round_up(arena.bytes, kLineBytes);
  return layout;
}

template <class T>
class TiledBatchAssigner final : public kmeans::BatchAssigner {
 public:
  TiledBatchAssigner(Queue queue, const kmeans::Fits<T>& fits, i64 count)
      : queue_(std::move(queue)),
        unit_(MatrixUnit::of(queue_.device())),
        bound_(filter_bound(unit_.kind, fits.problems.columns)),
        count_(count),
        layout_(lay_out_fits<T>(fits.problems.rows, fits.problems.columns, fits.problems.clusters)),
        memory_(queue_, count * layout_.arena.bytes) {
    layout_.fits = fits;
    layout_.range = bound_.range;
    layout_.arena.memory = memory_.view();
    const TiledFits<T> all = shared_among(count);
    queue_.launch(RoundFits<T>{all, true}, {count * all.steps.parts, HalfOperands::kRows});
  }

  void assign(i64 running) override {
    queue_.launch(RoundFits<T>{layout_, false}, {count_});

    const TiledFits<T> all = shared_among(running);
    const kmeans::Fits<T>& fits = all.fits;
    const i64 groups = count_ * all.steps.parts;
    const View<u8> own = all.arena.stored(0);
    const View<u8> state = fits.arena.stored(0);
    const HalfOperands operands{all.rows.in(own).template as<u16>(), all.roundings.in(own),
                                all.pairs.in(own), fits.problems.clusters, all.depth};
    queue_.launch(unit_.kernel<Search>(),
                  SearchArguments{operands, all.extremes.in(own).template as<const float>(), bound_,
                                  all.lists_of(0), fits.labels.in(state), fits.progress.in(state),
                                  all.arena.bytes, fits.arena.bytes},
                  {groups, HalfOperands::kRows, HalfOperands::kScratchBytes});

    // For a LabelWriter's own table, as in local_sums_bytes.
    const i64 table = fits.words.count * i64{sizeof(i64)};
    const bool is_repaid =
        fits.problems.rows >= i64{4} * all.steps.parts * fits.problems.clusters &&
        table <= queue_.device().info().scratchpad_bytes / 2;
    queue_.launch(ResolveFits<T>{all}, {.groups = groups, .scratch_bytes = is_repaid ? table : 0});
  }

 private:
  // With enough groups for each fit that so many keep the device busy.
  TiledFits<T> shared_among(i64 running) const {
    const i64 slots = i64{queue_.device().info().compute_units} * HalfOperands::kGroupsPerCore;
    TiledFits<T> shared = layout_;
    shared.steps.parts = kmeans::Sharing::quickest(running, layout_.lengths.count, slots).parts;
    return shared;
  }

  Queue queue_;
  MatrixUnit unit_;
  kmeans::FilterBound<float> bound_;
  i64 count_;
  TiledFits<T> layout_;
  Buffer<u8> memory_;
};

template <class T>
class TiledBatches final : public kmeans::TunedBatches<T> {
 public:
  // Smaller problems are quicker with all their passes in one launch, as the portable plan has it.
  void improve(kmeans::BatchPlan<T>& plan, const DeviceInfo& /*device*/,
               const kmeans::BatchShape& batch) const override {
    constexpr int kFewestProducts = 512;  // For each row.
    if (!is_filtered(batch.columns) || batch.rows < 2 * HalfOperands::kRows ||
        batch.clusters < kStrip || i64{batch.clusters} * batch.columns < kFewestProducts) {
      return;
    }
    plan.assigner = [](const Queue& queue, const kmeans::Fits<T>& fits, i64 count) {
      return std::make_unique<TiledBatchAssigner<T>>(queue, fits, count);
    };
    plan.assigner_bytes = lay_out_fits<T>(batch.rows, batch.columns, batch.clusters).arena.bytes;
    plan.most_work = i64{1} << 31;
  }
};

const backend::RegisterExtension<kmeans::TunedBatches<float>, TiledBatches<float>> kFloat32Batches;
const backend::RegisterExtension<kmeans::TunedBatches<double>, TiledBatches<double>>
    kFloat64Batches;

}  // namespace
}  // namespace smalt::intel
