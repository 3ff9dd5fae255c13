#include "backends/cuda/kmeans/planner.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cuda/kmeans/arguments.cuh"

namespace smalt::cuda {
namespace {

constexpr int kLongestSum = 3200;  // Of products, in one accumulator of a matrix unit.

const char* work_type(const KMeansShape& shape) {
  return shape.work == DType::float64 ? "double" : "float";
}

std::string lanes(int count) { return concat("smalt::cuda::Lanes<", count, ">"); }

std::string row_team(const KMeansShape& shape, u32 columns_per_lane) {
  const u32 wanted = ceil_div<u32>(shape.columns, columns_per_lane);
  return lanes(static_cast<int>(std::min(std::bit_ceil(wanted), 32U)));
}

std::string specialised(const std::string& type, const KMeansShape& shape) {
  return concat("smalt::cuda::Specialised<", type, ", smalt::DType::", shape.rows, ", ",
                shape.columns, ">");
}

// For rows of this type and layout, and any number of columns.
std::string for_any_width(const std::string& type, const KMeansShape& shape) {
  return concat(std::boolalpha, "smalt::cuda::Specialised<", type, ", smalt::DType::", shape.rows,
                ", 0, ", shape.are_adjacent, ">");
}

// Unrolling the loops over columns gains little unless they are few.
std::string for_few_or_any(const std::string& type, const KMeansShape& shape) {
  constexpr int kMostUnrolled = 32;
  return shape.columns <= kMostUnrolled ? specialised(type, shape) : for_any_width(type, shape);
}

KernelSource bounded(KernelSource kernel, int group_size, int groups_per_unit) {
  kernel.group_size = group_size;
  kernel.groups_per_unit = groups_per_unit;
  return kernel;
}

KernelSource kernel(const char* name, std::string variant, const char* header, std::string type) {
  return {.name = concat("kmeans::", name),
          .variant = std::move(variant),
          .type = std::move(type),
          .source = concat("#include \"backends/cuda/kmeans/", header, "\"\n")};
}

KernelSource portable(const char* name, const KMeansShape& shape, const std::string& team = "") {
  const std::string type =
      concat("smalt::kmeans::", name, "<", work_type(shape), team.empty() ? "" : ", ", team, ">");
  return kernel(name, team.empty() ? "specialised" : "teams", "warp.cuh",
                for_few_or_any(type, shape));
}

KernelSource by_teams(const char* name, const KMeansShape& shape, int team) {
  return kernel(name, "teams", "warp.cuh",
                concat("smalt::kmeans::", name, "<", work_type(shape), ", ", lanes(team), ">"));
}

template <class T>
DirectPlan direct_plan(const Gpu& gpu, const KMeansShape& shape) {
  using Arguments = DirectArguments<T>;
  const int row_bytes = shape.columns * int{sizeof(T)};
  const int most_rows = is_same<T, float> ? 4 : 2;
  const int rows = std::clamp(static_cast<int>(std::bit_floor(128U / row_bytes)), 1, most_rows);
  const int groups_per_unit = row_bytes > (is_same<T, float> ? 128 : 48) ? 1 : 2;
  const i64 centre_bytes = i64{round_up(shape.clusters, Arguments::kSlots)} *
                           Arguments::pitch(shape.columns) * i64{sizeof(T)};
  const bool centres_fit = centre_bytes <= gpu.shared_bytes / 4;
  KernelSource search =
      kernel("DirectSearch", "direct", "direct.cuh",
             specialised(concat(std::boolalpha, "smalt::cuda::DirectSearch<", work_type(shape),
                                ", ", shape.columns, ", ", rows, ", ", centres_fit, ">"),
                         shape));
  search.group_size = kSearchThreads;
  search.groups_per_unit = groups_per_unit;
  return {search,
          (centres_fit ? centre_bytes : 0) + kSearchWarps * Arguments::queue_words(rows) * 4};
}

struct SearchPlan {
  KernelSource kernel;
  int rows_per_tile;
  int centres_per_tile;
  i64 scratch_bytes;
  int block = 0;  // See kmeans::half_bound.
};

int narrow_tile(int clusters) { return clusters <= 64 ? 64 : 128; }

// As many warpgroups as have registers for the accumulator, the minima and two sets of A fragments.
std::optional<SearchPlan> resident_search(const Gpu& gpu, int columns, int clusters) {
  constexpr int kMostColumns = 144;
  const int centres = narrow_tile(clusters);
  const int tiles = ceil_div(clusters, centres);
  const i64 bytes = i64{tiles} * centres * columns * 2;
  if (columns > kMostColumns || bytes > gpu.shared_bytes - kSpareSharedBytes) return std::nullopt;
  const int registers = centres / 2 + (tiles > 1 ? 80 : 48) + columns / 2;
  KernelSource search =
      kernel("TensorSearch", "", "resident.cuh",
             concat("smalt::cuda::ResidentSearch<", columns, ", ", centres, ", ", tiles, ">"));
  search.group_size = 128 * std::clamp(512 / registers, 2, 4);
  search.groups_per_unit = 1;
  return SearchPlan{search, TensorArguments::kRowsPerWarp, centres, bytes};
}

// The same count of registers, with one set of A fragments. A ring of under four stages would
// stall.
std::optional<SearchPlan> stationary_search(const Gpu& gpu, int columns, int clusters) {
  constexpr int kFewestClusters = 257;
  constexpr int kFewestStages = 4;
  constexpr int kMostStages = 8;
  if (gpu.matrix_unit() != MatrixUnit::wgmma || clusters < kFewestClusters) return std::nullopt;
  const int centres = columns <= 144 ? 128 : 64;
  const int stage_bytes = centres * columns * 2 + 16;
  const i64 stages =
      std::min<i64>(kMostStages, (gpu.shared_bytes - kSpareSharedBytes) / stage_bytes);
  if (stages < kFewestStages) return std::nullopt;
  const int warpgroups = columns <= 272 ? 3 : 2;
  const KernelSource search =
      kernel("TensorSearch", "", "stationary.cuh",
             concat("smalt::cuda::StationarySearch<", columns, ", ", centres, ", ",
                    ceil_div(clusters, centres), ", ", warpgroups, ", ", stages, ">"));
  return SearchPlan{bounded(search, 128 * warpgroups, 1), TensorArguments::kRowsPerWarp, centres,
                    stages * stage_bytes};
}

// Wide tiles save reads of the rows. With one tile it pays more to fit two blocks on a
// multiprocessor, so that one's epilogue overlaps the other's GEMM.
SearchPlan streamed_search(const Gpu& gpu, int columns, int clusters) {
  constexpr int kMostStages = 8;
  constexpr int kSumBlock = 480;  // Whole chunks of either size.
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  // A long sum in the matrix unit would loosen the bound, but a second accumulator takes registers.
  const int block = columns > kLongestSum ? kSumBlock : 0;
  const int centres = wgmma && clusters > 128 && block == 0 ? 256 : narrow_tile(clusters);
  const int tiles = ceil_div(clusters, centres);
  const int groups_per_unit =
      clusters <= (block == 0 ? 128 : 0) && gpu.shared_bytes > (128 << 10) ? 2 : 1;
  const int chunk = std::min(columns, wgmma ? 48 : 32);
  const int stage_bytes = TensorArguments::stage_bytes(centres, chunk);
  const i64 stages = std::min<i64>(
      kMostStages, (gpu.shared_bytes / groups_per_unit - kSpareSharedBytes) / stage_bytes);
  KernelSource search = kernel("TensorSearch", "", "streamed.cuh",
                               concat("smalt::cuda::StreamedSearch<", columns, ", ", centres, ", ",
                                      tiles, ", ", chunk, ", ", stages, ", ", block, ">"));
  search.group_size = kSearchThreads;
  search.groups_per_unit = groups_per_unit;
  return {search, TensorArguments::kRowsPerTile, centres, stages * stage_bytes, block};
}

// It sums all the products in one accumulator, so the search's bound must allow for that.
std::optional<KernelSource> plan_rescore(const Gpu& gpu, const KMeansShape& shape, int columns) {
  const i64 bytes = RescoreArguments<float>::scratch_bytes(columns / kmeans::HalfBlock::kColumns) +
                    kSpareSharedBytes;
  if (shape.clusters < TensorArguments::kFewestRescored || columns > kLongestSum ||
      bytes > gpu.shared_bytes)
    return std::nullopt;
  KernelSource rescore =
      kernel("RescoreRows", "mma.sync", "rescore.cuh",
             for_any_width(concat("smalt::cuda::RescoreRows<", work_type(shape), ">"), shape));
  rescore.source.insert(0, "#define SMALT_MMA_SYNC\n");
  return bounded(rescore, kSearchThreads, 2);
}

SearchPlan plan_search(const Gpu& gpu, int columns, int clusters) {
  if (auto plan = resident_search(gpu, columns, clusters)) return *plan;
  if (auto plan = stationary_search(gpu, columns, clusters)) return *plan;
  return streamed_search(gpu, columns, clusters);
}

}  // namespace

// With few columns float16 rules out little, and the products are not the main cost.
bool prefers_direct(const Gpu& gpu, const KMeansShape& shape) {
  constexpr int kAlways = 8;
  constexpr int kMostColumns = 32;
  constexpr i64 kFewProducts = 512;
  if (shape.columns > kMostColumns || shape.shuns_direct) return false;
  return shape.columns <= kAlways || i64{shape.columns} * shape.clusters <= kFewProducts ||
         gpu.matrix_unit() == MatrixUnit::none;
}

bool uses_tensor_cores(const Gpu& gpu, const KMeansShape& shape) {
  constexpr int kMostColumns = 1 << 18;  // Keeps the bound's floor as small as its proof assumes.
  return !prefers_direct(gpu, shape) && gpu.matrix_unit() != MatrixUnit::none &&
         shape.columns <= kMostColumns;
}

std::optional<DirectPlan> plan_direct(const Gpu& gpu, const KMeansShape& shape) {
  if (!prefers_direct(gpu, shape)) return std::nullopt;
  return shape.work == DType::float64 ? direct_plan<double>(gpu, shape)
                                      : direct_plan<float>(gpu, shape);
}

std::optional<TensorPlan> plan_tensor(const Gpu& gpu, const KMeansShape& shape) {
  if (!uses_tensor_cores(gpu, shape)) return std::nullopt;
  const int coded = shape.columns + (shape.has_regions ? kmeans::kRegionColumns : 0);
  const int columns = kmeans::half_columns(coded);
  const SearchPlan search = plan_search(gpu, columns, shape.clusters);
  const std::string work = work_type(shape);
  const bool is_double = shape.work == DType::float64;
  const int row_lanes = columns > kLongestSum ? 32 : columns > 16 ? 4 : 2;
  const int centre_lanes = columns > 64 ? 32 : 4;
  const auto rounding = [&](const char* name, const KMeansShape& points, int team,
                            const char* layout, int tile) {
    return bounded(
        kernel(name, "tiled", "epilogue.cuh",
               for_any_width(concat("smalt::kmeans::RoundToHalves<", work, ", ", lanes(team),
                                    ", smalt::cuda::", layout, "<", tile, ">>"),
                             points)),
        256, is_double ? 2 : 4);
  };
  // Narrow rows are moved by the teams that resolve them, which takes more lanes.
  const std::string resolvers = row_team(shape, shape.columns <= 32 ? 8 : 16);
  TensorPlan plan{
      .round_rows = rounding("RoundRows", shape, row_lanes, "TileLayout", search.rows_per_tile),
      .describe = by_teams("DescribeCentres", shape, centre_lanes),
      .round_centres =
          rounding("RoundCentres", {shape.work, shape.work, shape.columns, shape.clusters, true},
                   centre_lanes, "CentreLayout", search.centres_per_tile),
      .search = search.kernel,
      .resolve = bounded(
          kernel("ResolveRows", "teams", "resolve.cuh",
                 for_few_or_any(concat("smalt::cuda::ResolveRows<", work, ", ", resolvers, ">"),
                                shape)),
          512, is_double ? 1 : 2),
      .rescore = plan_rescore(gpu, shape, columns),
      .settle =
          bounded(kernel("SettleCrowd", "tiled", "crowd.cuh",
                         for_any_width(concat("smalt::cuda::SettleCrowd<", work, ">"), shape)),
                  256, is_double ? 1 : 2),
      .bound = kmeans::half_bound(coded, search.block),
      .half_columns = columns,
      .rows_per_tile = search.rows_per_tile,
      .centres_per_tile = search.centres_per_tile,
      .row_lanes = row_lanes,
      .centre_lanes = centre_lanes,
      .scratch_bytes = search.scratch_bytes};
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  plan.search.variant = wgmma ? "wgmma" : "mma.sync";
  if (!wgmma) plan.search.source.insert(0, "#define SMALT_MMA_SYNC\n");
  return plan;
}

KernelSource find_regions_kernel(DType work) {
  return by_teams("FindRegions", {work}, kRegionLanes);
}

MovePlan plan_moves(const KMeansShape& shape, int depth) {
  const auto step = [](const char* name, const std::string& type, int group_size,
                       int groups_per_unit) {
    return bounded(kernel(name, "sorted", "moves.cuh", type), group_size, groups_per_unit);
  };
  const std::string sum = concat("smalt::cuda::SumMoves<", work_type(shape), ", ", depth, ">");
  const bool is_light = shape.work == DType::float32 && depth <= 3;
  return {step("PlaceBuckets", "smalt::cuda::PlaceBuckets", 1024, 1),
          step("SortMoves", "smalt::cuda::SortMoves", 256, 1),
          step("SumMoves", for_any_width(sum, shape), 128,
               is_light     ? 4
               : depth <= 4 ? 3
                            : 2)};
}

KernelSource assign_by_teams(const KMeansShape& shape) {
  return portable("Assign", shape, row_team(shape, 8));
}

KernelSource plan_step(kmeans::Step step, const KMeansShape& shape) {
  switch (step) {
    case kmeans::Step::measure_cost: return portable("MeasureCost", shape, row_team(shape, 16));
    case kmeans::Step::draw_seeds: return portable("DrawSeeds", shape);
    case kmeans::Step::try_seeds: return portable("TrySeeds", shape);
    default: return portable("Transform", shape);
  }
}

bool KernelQuota::admits(const KernelSource& kernel) {
  std::unique_lock lock(mutex_);
  if (std::ssize(types_) < most_) types_.insert(kernel.type);
  if (types_.contains(kernel.type)) return true;
  if (std::exchange(has_warned_, true)) return false;
  lock.unlock();
  warn(concat("this process has compiled ", most_, " KMeans kernels, so new shapes get the slower ",
              "portable ones; a new process starts afresh"));
  return false;
}

bool is_within_quota(const KernelSource& kernel) {
  constexpr i64 kMostKernels = 4096;
  static auto& quota = *new KernelQuota(kMostKernels);
  return quota.admits(kernel);
}

}  // namespace smalt::cuda
