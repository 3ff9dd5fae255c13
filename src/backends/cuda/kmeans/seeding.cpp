#include "backends/cuda/kmeans/seeding.hpp"

#include <utility>

#include "backends/cuda/kmeans/arguments.cuh"
#include "backends/cuda/kmeans/half_frame.hpp"
#include "backends/cuda/kmeans/marking.cuh"
#include "backends/cuda/kmeans/planner.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_seeding.hpp"

namespace smalt::cuda {
namespace {

constexpr int kRowRoundingLanes = 4;
constexpr int kCandidateRoundingLanes = 32;

KernelSource rounding_kernel(const char* name, int lanes, int points_per_tile) {
  return {.name = name,
          .variant = "tiled",
          .type = concat("smalt::kmeans::RoundToHalves<float, smalt::cuda::Lanes<", lanes,
                         ">, smalt::cuda::TileLayout<", points_per_tile, ">>"),
          .source = "#include \"backends/cuda/kmeans/epilogue.cuh\"\n"};
}

// Rounds the rows to float16 once, and the candidates for each pool.
class TensorFilter {
 public:
  TensorFilter(const kmeans::Job<float>& job, const MarkingPlan& plan,
               const std::optional<kmeans::Regions<float>>& regions)
      : job_(job),
        round_candidates_(shared_kernel(plan.round_candidates)),
        mark_(shared_kernel(plan.mark)),
        scratch_bytes_(plan.scratch_bytes),
        frame_(job.queue, job.frame, plan.bound, regions),
        blocks_(plan.depth / kmeans::HalfBlock::kColumns),
        roundings_(job.queue, round_up(job.data.rows.rows, kTile)),
        rows_(job.queue, roundings_.size() * blocks_),
        candidates_(job.queue, kmeans::kMostCandidates * blocks_),
        extremes_(Buffer<u32>::zeros(job.queue, 2)),
        slicer_(kmeans::pool_slicer(job, i64{1} << 37)) {
    frame_.round(job.queue, shared_kernel(plan.round_rows), kRowRoundingLanes,
                 {.points = job.data.rows,
                  .count = roundings_.size(),
                  .blocks = rows_.view(),
                  .roundings = roundings_.view()});
  }

  // With regions, whose origins come from a sample of the rows that is freed before them.
  static kmeans::Workspace workspace(int columns) {
    const i64 copy = kmeans::half_columns(columns + kmeans::kRegionColumns) * i64{sizeof(Half)};
    const i64 per_row = copy + i64{sizeof(kmeans::RowRounding)} + 1;
    const i64 origins = i64{kmeans::kMostRegions} * columns * i64{sizeof(float)};
    return {(kmeans::kMostCandidates + kTile) * per_row + origins, per_row};
  }

  void mark(const kmeans::Marking& marking) {
    const Queue& queue = job_.queue;
    const kmeans::Centres<float>& pool = marking.candidates;
    frame_.round(queue, round_candidates_, kCandidateRoundingLanes,
                 {.points = Matrix::row_major(pool.values.data(), pool.count, pool.columns),
                  .count = kmeans::kMostCandidates,
                  .blocks = candidates_.view(),
                  .extremes = extremes_.view()});
    queue.fill(marking.marks.words.data(), 0, marking.marks.words.size() * i64{sizeof(u32)});
    slicer_.run(queue, job_.poll, marking.closest.size(), [&](i64 first, i64 count) {
      const i64 padded = round_up(count, kTile);
      queue.launch(mark_,
                   MarkingArguments{marking.slice(first, count),
                                    rows_.view().slice(first * blocks_, padded * blocks_),
                                    candidates_.view(), roundings_.view().slice(first, padded),
                                    frame_.bound(), frame_.scale()},
                   {std::min<i64>(padded / kTile, job_.device().compute_units), kSearchThreads,
                    scratch_bytes_});
    });
  }

 private:
  static constexpr i64 kTile = TensorArguments::kRowsPerTile;

  const kmeans::Job<float>& job_;
  const Kernel& round_candidates_;
  const Kernel& mark_;
  i64 scratch_bytes_;
  HalfFrame<float> frame_;
  i64 blocks_;  // In each point's copy.
  Buffer<kmeans::RowRounding> roundings_;
  Buffer<kmeans::HalfBlock> rows_;
  Buffer<kmeans::HalfBlock> candidates_;
  Buffer<u32> extremes_;  // Unused, but they tell RoundToHalves that its points are centres.
  kmeans::Slicer slicer_;
};

// Groups of rows that lie far apart need an origin each. But a region's filter rules out nothing
// for a row whose nearest seed is in another, so it takes over only when each can have a seed.
class TensorMarker final : public kmeans::Marker {
 public:
  TensorMarker(const kmeans::Job<float>& job, MarkingPlan plan)
      : job_(job),
        plan_(std::move(plan)),
        regional_plan_(
            plan_marking(Gpu::of(job.device()), job.data.columns() + kmeans::kRegionColumns)),
        regions_(regional_plan_ ? kmeans::find_regions(job) : std::nullopt) {}

  void mark(const kmeans::Marking& marking, i64 seeds) override {
    if (regions_ && regional_plan_ &&
        seeds * job_.data.columns() >= std::ssize(regions_->origins)) {
      filter_.emplace(job_, *regional_plan_, std::exchange(regions_, std::nullopt));
    }
    (filter_ ? *filter_ : filter_.emplace(job_, plan_, std::nullopt)).mark(marking);
  }

 private:
  const kmeans::Job<float>& job_;
  MarkingPlan plan_;
  std::optional<MarkingPlan> regional_plan_;
  std::optional<kmeans::Regions<float>> regions_;  // Until the filter has them.
  std::optional<TensorFilter> filter_;
};

class TunedSeeding final : public kmeans::TunedSeeding {
 public:
  std::unique_ptr<kmeans::Marker> marker(const kmeans::Job<float>& job) const override {
    const auto plan = plan_marking(Gpu::of(job.device()), job.data.columns());
    if (!plan) return nullptr;
    return std::make_unique<TensorMarker>(job, *plan);
  }

  kmeans::Workspace workspace(const DeviceInfo& device, int columns,
                              int /*candidates*/) const override {
    return plan_marking(Gpu::of(device), columns) ? TensorFilter::workspace(columns)
                                                  : kmeans::Workspace{};
  }

  std::vector<const Kernel*> marker_kernels(const kmeans::Job<float>& job) const override {
    const auto plan = plan_marking(Gpu::of(job.device()), job.data.columns());
    if (!plan) return {};
    return {&shared_kernel(plan->mark), &shared_kernel(plan->round_rows),
            &shared_kernel(plan->round_candidates)};
  }

  kmeans::MeasuringKernels measuring_kernels(int columns) const override {
    const int lanes = measuring_lanes(columns);
    const auto kernel = [&](const char* name) {
      return &shared_kernel(measuring_kernel(name, lanes));
    };
    return {kernel("FindRejections"), kernel("TryCandidates"), kernel("MeasurePairs"), lanes};
  }

  kmeans::Substitute measure_trials(DType work, i64 columns, i64 /*points*/) const override {
    constexpr i64 kFewestColumns = 256;  // That repay a warp's reductions.
    if (columns < kFewestColumns) return {};
    return {&shared_kernel(trials_kernel(work))};
  }
};

const backend::RegisterExtension<kmeans::TunedSeeding, TunedSeeding> kSeeding;

}  // namespace

std::optional<MarkingPlan> plan_marking(const Gpu& gpu, int columns) {
  constexpr i64 kMostStages = 8;
  if (gpu.matrix_unit() == MatrixUnit::none || !kmeans::half_bound(columns).is_usable())
    return std::nullopt;
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  const int depth = kmeans::half_columns(columns);
  const int chunk = std::min(depth, wgmma ? 48 : 32);
  const i64 stage_bytes = TensorArguments::stage_bytes(kmeans::kMostCandidates, chunk);
  const i64 stages = std::min((gpu.shared_bytes - kSpareSharedBytes) / stage_bytes, kMostStages);
  return MarkingPlan{
      kmeans::half_bound(columns),
      depth,
      rounding_kernel("kmeans::RoundRows", kRowRoundingLanes, TensorArguments::kRowsPerTile),
      rounding_kernel("kmeans::RoundCandidates", kCandidateRoundingLanes, kmeans::kMostCandidates),
      {.name = "kmeans::TensorMarks",
       .variant = wgmma ? "wgmma" : "mma.sync",
       .type = concat("smalt::cuda::TensorMarks<", depth, ", ", chunk, ", ", stages, ">"),
       .source = concat(wgmma ? "" : "#define SMALT_MMA_SYNC\n",
                        "#include \"backends/cuda/kmeans/marks.cuh\"\n"),
       .group_size = kSearchThreads,
       .groups_per_unit = 1},
      stages * stage_bytes};
}

// A lane has four loads of four columns in flight.
int measuring_lanes(int columns) {
  if (columns <= 16) return 1;
  if (columns <= 64) return 4;
  return columns <= 256 ? 8 : 32;
}

KernelSource trials_kernel(DType work) {
  return {.name = "kmeans::MeasureTrials",
          .variant = "warps",
          .type = concat("smalt::cuda::MeasureTrials<", work == DType::float64 ? "double" : "float",
                         ">"),
          .source = "#include \"backends/cuda/kmeans/trials.cuh\"\n",
          .group_size = kSearchThreads,
          .groups_per_unit = work == DType::float64 ? 1 : 2};  // Doubles would spill with two.
}

KernelSource measuring_kernel(const char* name, int lanes) {
  return {.name = concat("kmeans::", name),
          .variant = "teams",
          .type = concat("smalt::kmeans::", name, "<smalt::cuda::Lanes<", lanes, ">>"),
          .source =
              "#include \"backends/cuda/kmeans/warp.cuh\"\n"
              "#include \"kernels/kmeans/seeding/walk.hpp\"\n",
          .group_size = LaunchShape{}.group_size,
          .groups_per_unit = kmeans::TryCandidates<>::kGroupsPerUnit};
}

}  // namespace smalt::cuda
