// Offers the tuned kernels for batches of KMeans problems.
#include "backends/cuda/kmeans/batch/arguments.cuh"
#include "backends/cuda/kmeans/batch/planner.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_batches.hpp"

namespace smalt::cuda {
namespace {

constexpr int kLanesPerWarp = 32;

// Of a fit's rows, in whole tiles.
i64 padded_rows(i64 rows) { return round_up(rows, TensorArguments::kRowsPerTile); }

template <class T>
TensorFits<T> lay_out_search(const TensorPlan& plan, i64 rows, int clusters) {
  constexpr i64 kLineBytes = 128;
  const i64 blocks = plan.half_columns / kmeans::HalfBlock::kColumns;
  TensorFits<T> layout{.bound = plan.bound,
                       .padded_clusters = round_up<u32>(clusters, plan.centres_per_tile)};
  kmeans::Arena& arena = layout.arena;
  arena.add(layout.rows, padded_rows(rows) * blocks);
  arena.add(layout.centres, layout.padded_clusters * blocks);
  arena.add(layout.roundings, padded_rows(rows));
  // Each list has room for all its warp's rows. They are at most a tile more than its share.
  const i64 warps = plan.search.group_size / kLanesPerWarp;
  const i64 most_lists = round_up(padded_rows(rows) / TensorArguments::kRowsPerWarp, warps);
  arena.add(layout.entries,
            2 * most_lists * TensorArguments::kRowsPerWarp * TensorArguments::Entry::kWords);
  arena.add(layout.lengths, most_lists);
  arena.add(layout.extremes, 2);
  arena.bytes = round_up(arena.bytes, kLineBytes);
  return layout;
}

template <class T>
class TensorBatchAssigner final : public kmeans::BatchAssigner {
 public:
  TensorBatchAssigner(Queue queue, TensorPlan plan, const kmeans::Fits<T>& fits, i64 count)
      : queue_(std::move(queue)),
        plan_(std::move(plan)),
        round_centres_(shared_kernel(plan_.round_centres)),
        search_(shared_kernel(plan_.search)),
        resolve_(shared_kernel(plan_.resolve)),
        count_(count),
        arguments_(lay_out_search<T>(plan_, fits.problems.rows, fits.problems.clusters)),
        memory_(queue_, count * arguments_.arena.bytes) {
    arguments_.fits = fits;
    arguments_.arena.memory = memory_.view();
    round(shared_kernel(plan_.round_rows), count,
          i64{arguments_.roundings.count} * plan_.row_lanes);
  }

  void assign(i64 running) override {
    // Starting a search takes about as long as this many sweeps of its warps over the centres.
    constexpr double kSweepsToStart = 1;
    round(round_centres_, running, i64{arguments_.padded_clusters} * plan_.centre_lanes);

    const i64 tiles = arguments_.roundings.count / TensorArguments::kRowsPerWarp;
    const i64 warps = plan_.search.group_size / kLanesPerWarp;
    const i64 searchers = parts(search_, running, ceil_div(tiles, warps), kSweepsToStart);
    arguments_.lists = searchers * warps;
    arguments_.capacity = ceil_div(tiles, arguments_.lists) * TensorArguments::kRowsPerWarp *
                          TensorArguments::Entry::kWords;
    launch(search_, searchers, plan_.scratch_bytes);

    const kmeans::Fits<T>& fits = arguments_.fits;
    const i64 resolvers =
        parts(resolve_, running, ceil_div(fits.problems.rows, plan_.resolve.group_size), 1);
    // For a LabelWriter's own table, as in local_sums_bytes.
    const i64 table = fits.words.count * i64{sizeof(i64)};
    const i64 room =
        queue_.device().info().scratchpad_bytes / plan_.resolve.groups_per_unit - kSpareSharedBytes;
    const bool is_repaid = fits.problems.rows >= 4 * resolvers * fits.problems.clusters;
    launch(resolve_, resolvers, is_repaid && table <= room ? table : 0);
  }

 private:
  i64 parts(const Kernel& kernel, i64 running, i64 pieces, double start) const {
    const i64 slots = i64{queue_.device().info().compute_units} * kernel.source().groups_per_unit;
    return kmeans::Sharing::quickest(running, pieces, slots, start).parts;
  }

  void round(const Kernel& kernel, i64 running, i64 lanes) {
    launch(kernel, parts(kernel, running, ceil_div(lanes, kernel.source().group_size), 1), 0);
  }

  void launch(const Kernel& kernel, i64 parts, i64 scratch_bytes) {
    arguments_.steps.parts = parts;
    queue_.launch(kernel, arguments_, {count_ * parts, kernel.source().group_size, scratch_bytes});
  }

  Queue queue_;
  TensorPlan plan_;
  const Kernel& round_centres_;
  const Kernel& search_;
  const Kernel& resolve_;
  i64 count_;
  TensorFits<T> arguments_;
  Buffer<u8> memory_;
};

kmeans::SteppedKernel stepped(const DeviceInfo& device, const KernelSource& kernel,
                              i64 scratch_bytes) {
  return {&shared_kernel(kernel), scratch_bytes,
          device.scratchpad_bytes / kernel.groups_per_unit - kSpareSharedBytes,
          kernel.groups_per_unit};
}

template <class T>
class CudaBatches final : public kmeans::TunedBatches<T> {
 public:
  void improve(kmeans::BatchPlan<T>& plan, const DeviceInfo& device,
               const kmeans::BatchShape& batch) const override {
    const Gpu gpu = Gpu::of(device);
    const KMeansShape widened{dtype_of<T>, dtype_of<T>, batch.columns, batch.clusters, true};
    KMeansShape stored = widened;
    stored.rows = batch.dtype;
    plan.seed = stepped(device, seed_in_registers(widened), 0);
    plan.seeding_span = kLanesPerWarp * kRowsPerSeedingLane;
    plan.seeding_spans_per_task = kSearchWarps;
    plan.keeps_measures = batch.columns >= 32;  // Then they are small beside the rows.
    plan.reads_rows_with_gaps = true;
    if (const auto tensor = plan_batch_tensor(gpu, stored, batch.rows)) {
      if (is_within_quota(tensor->search.search)) use_tensor_cores(plan, device, batch, *tensor);
    } else if (const auto direct = plan_direct(gpu, widened)) {
      using Arguments = DirectArguments<T>;
      const KernelSource kernel = iterate_directly(widened, *direct);
      if (!is_within_quota(kernel)) return;
      plan.iterate = stepped(device, kernel, direct->scratch_bytes);
      plan.framing = {Arguments::kSlots, 1, Arguments::pitch(batch.columns)};
      plan.rows_per_task = kSearchThreads * Arguments::kScannedPerThread;
      plan.most_work = i64{1} << 31;
    }
  }

 private:
  static void use_tensor_cores(kmeans::BatchPlan<T>& plan, const DeviceInfo& device,
                               const kmeans::BatchShape& batch, const BatchTensorPlan& tensor) {
    // Measuring this many products takes a problem as long as a pass of its own would.
    constexpr i64 kProductsOfAPass = i64{1} << 26;
    plan.iterate = stepped(device, tensor.iterate, 0);
    plan.assigner = [search = tensor.search](const Queue& queue, const kmeans::Fits<T>& fits,
                                             i64 count) {
      return std::make_unique<TensorBatchAssigner<T>>(queue, search, fits, count);
    };
    plan.assigner_bytes = lay_out_search<T>(tensor.search, batch.rows, batch.clusters).arena.bytes;
    const TensorPlan& search = tensor.search;
    plan.assigner_kernels = {&shared_kernel(search.resolve), &shared_kernel(search.search),
                             &shared_kernel(search.round_rows),
                             &shared_kernel(search.round_centres)};
    plan.most_crowding = static_cast<i32>(
        std::max(kProductsOfAPass / batch.columns / Crowd::kFewestCandidates, batch.rows));
    plan.reads_narrow_rows = true;
    plan.most_values = 1 << 24;
    plan.most_work = i64{1} << 35;
  }
};

const backend::RegisterExtension<kmeans::TunedBatches<float>, CudaBatches<float>> kFloat32Batches;
const backend::RegisterExtension<kmeans::TunedBatches<double>, CudaBatches<double>> kFloat64Batches;

}  // namespace
}  // namespace smalt::cuda
