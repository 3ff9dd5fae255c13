#include "backends/cuda/kmeans_plan.hpp"

#include <algorithm>
#include <bit>

#include "backends/cuda/kernels/kmeans_arguments.hpp"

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
          .source = concat("#include \"backends/cuda/kernels/", header, "\"\n")};
}

KernelSource portable(const char* name, const KMeansShape& shape, const std::string& team = "") {
  return kernel(name, team.empty() ? "specialised" : "teams", "kmeans_warp.hpp",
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
      kernel("DirectSearch", "direct", "kmeans_direct.hpp",
             specialised(concat(std::boolalpha, "smalt::cuda::DirectSearch<", work_type(shape),
                                ", ", shape.columns, ", ", rows, ", ", centres_fit, ">"),
                         shape));
  search.group_size = kSearchThreads;
  search.groups_per_unit = groups_per_unit;
  return {search,
          (centres_fit ? centre_bytes : 0) + kSearchWarps * Arguments::queue_words(rows) * 4};
}

struct Tile {
  int centres;
  int groups_per_unit;
};

// Wide tiles save reads of the rows. With few columns or centres it pays more to fit two blocks on
// a multiprocessor, so that one sifts while the other multiplies; their registers then hold 128
// centres only if there is no second tile.
Tile choose_tile(const Gpu& gpu, int columns, int clusters) {
  const int pair = gpu.shared_bytes > (128 << 10) ? 2 : 1;
  if (clusters <= 128) return {clusters <= 64 ? 64 : 128, pair};
  if (gpu.matrix_unit() != MatrixUnit::wgmma) return {128, 1};
  return columns > 48 ? Tile{256, 1} : Tile{64, pair};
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
  constexpr int kMostStages = 8;
  constexpr int kSettleThreads = 512;
  const bool wgmma = gpu.matrix_unit() == MatrixUnit::wgmma;
  const int columns = kmeans::half_columns(shape.columns);
  const auto [centres, groups_per_unit] = choose_tile(gpu, columns, shape.clusters);
  const int chunk = std::min(columns, wgmma ? 48 : 32);
  const int stage_bytes = TensorArguments::stage_bytes(centres, chunk);
  const auto stages = static_cast<int>(std::min<i64>(
      kMostStages, (gpu.shared_bytes / groups_per_unit - kSpareSharedBytes) / stage_bytes));

  const auto rounding = [&](const char* name, int team, const char* layout, int points) {
    return kernel(name, "tiled", "kmeans_tensor.hpp",
                  concat("smalt::kmeans::RoundToHalves<", work_type(shape), ", ", lanes(team),
                         ", smalt::cuda::", layout, "<", points, ">>"));
  };
  const int centre_lanes = columns > 64 ? 32 : 4;
  TensorPlan plan{
      rounding("RoundRows", columns > 16 ? 4 : 2, "TileLayout", TensorArguments::kRowsPerTile),
      rounding("RoundCentres", centre_lanes, "CentreLayout", centres),
      kernel("TensorSearch", wgmma ? "wgmma" : "mma.sync", "kmeans_tensor.hpp",
             concat("smalt::cuda::TensorSearch<", columns, ", ", centres, ", ",
                    ceil_div(shape.clusters, centres), ", ", chunk, ", ", stages, ">")),
      portable("SettleShortlists", shape, row_team(shape, 4)),
      centres,
      centre_lanes,
      i64{stages} * stage_bytes};
  if (!wgmma) plan.search.source.insert(0, "#define SMALT_MMA_SYNC\n");
  plan.search.group_size = kSearchThreads;
  plan.search.groups_per_unit = groups_per_unit;
  plan.settle.group_size = kSettleThreads;
  plan.settle.groups_per_unit = shape.work == DType::float64 ? 1 : 2;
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

}  // namespace smalt::cuda
