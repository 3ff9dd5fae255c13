#include "backends/cuda/kmeans/planner.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cuda/kmeans/arguments.cuh"

namespace smalt::cuda {
namespace {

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

KernelSource kernel(const char* name, std::string variant, const char* header, std::string type) {
  return {.name = concat("kmeans::", name),
          .variant = std::move(variant),
          .type = std::move(type),
          .source = concat("#include \"backends/cuda/kmeans/", header, "\"\n")};
}

KernelSource portable(const char* name, const KMeansShape& shape, const std::string& team = "") {
  return kernel(name, team.empty() ? "specialised" : "teams", "warp.cuh",
                specialised(concat("smalt::kmeans::", name, "<", work_type(shape),
                                   team.empty() ? "" : ", ", team, ">"),
                            shape));
}

// With few columns float16 rules out little, and the products are not the main cost.
bool prefers_direct(const Gpu& gpu, const KMeansShape& shape) {
  constexpr int kAlways = 8;
  constexpr int kMostColumns = 32;
  constexpr i64 kFewProducts = 512;
  if (shape.columns > kMostColumns) return false;
  return shape.columns <= kAlways || i64{shape.columns} * shape.clusters <= kFewProducts ||
         gpu.matrix_unit() == MatrixUnit::none;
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

// Wide tiles save reads of the rows. With one tile it pays more to fit two blocks on a
// multiprocessor, so that one's epilogue overlaps the other's GEMM.
SearchPlan streamed_search(const Gpu& gpu, int columns, int clusters) {
  constexpr int kMostStages = 8;
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  const int centres = wgmma && clusters > 128 ? 256 : narrow_tile(clusters);
  const int tiles = ceil_div(clusters, centres);
  const int groups_per_unit = clusters <= 128 && gpu.shared_bytes > (128 << 10) ? 2 : 1;
  const int chunk = std::min(columns, wgmma ? 48 : 32);
  const int stage_bytes = TensorArguments::stage_bytes(centres, chunk);
  const i64 stages = std::min<i64>(
      kMostStages, (gpu.shared_bytes / groups_per_unit - kSpareSharedBytes) / stage_bytes);
  KernelSource search = kernel("TensorSearch", "", "streamed.cuh",
                               concat("smalt::cuda::StreamedSearch<", columns, ", ", centres, ", ",
                                      tiles, ", ", chunk, ", ", stages, ">"));
  search.group_size = kSearchThreads;
  search.groups_per_unit = groups_per_unit;
  return {search, TensorArguments::kRowsPerTile, centres, stages * stage_bytes};
}

}  // namespace

std::optional<DirectPlan> plan_direct(const Gpu& gpu, const KMeansShape& shape) {
  if (!prefers_direct(gpu, shape)) return std::nullopt;
  return shape.work == DType::float64 ? direct_plan<double>(gpu, shape)
                                      : direct_plan<float>(gpu, shape);
}

std::optional<TensorPlan> plan_tensor(const Gpu& gpu, const KMeansShape& shape) {
  if (prefers_direct(gpu, shape) || gpu.matrix_unit() == MatrixUnit::none ||
      !kmeans::half_bound(shape.columns).is_usable()) {
    return std::nullopt;
  }
  constexpr int kResolveThreads = 512;
  const int columns = kmeans::half_columns(shape.columns);
  const SearchPlan search = resident_search(gpu, columns, shape.clusters)
                                .value_or(streamed_search(gpu, columns, shape.clusters));
  const auto rounding = [&](const char* name, int team, const char* layout, int points) {
    return kernel(name, "tiled", "epilogue.cuh",
                  concat("smalt::kmeans::RoundToHalves<", work_type(shape), ", ", lanes(team),
                         ", smalt::cuda::", layout, "<", points, ">>"));
  };
  const int centre_lanes = columns > 64 ? 32 : 4;
  TensorPlan plan{rounding("RoundRows", columns > 16 ? 4 : 2, "TileLayout", search.rows_per_tile),
                  rounding("RoundCentres", centre_lanes, "CentreLayout", search.centres_per_tile),
                  search.kernel,
                  portable("ResolveShortlists", shape, row_team(shape, 4)),
                  search.centres_per_tile,
                  centre_lanes,
                  search.scratch_bytes};
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  plan.search.variant = wgmma ? "wgmma" : "mma.sync";
  if (!wgmma) plan.search.source.insert(0, "#define SMALT_MMA_SYNC\n");
  plan.resolve.group_size = kResolveThreads;
  plan.resolve.groups_per_unit = shape.work == DType::float64 ? 1 : 2;
  return plan;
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

}  // namespace smalt::cuda
