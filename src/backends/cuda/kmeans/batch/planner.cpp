#include "backends/cuda/kmeans/batch/planner.hpp"

#include "backends/cuda/kmeans/arguments.cuh"

namespace smalt::cuda {
namespace {

const char* work_of(const KMeansShape& shape) {
  return shape.work == DType::float64 ? "double" : "float";
}

// `kernel` brings the search's header and the bounds on the block.
KernelSource iterate_with(KernelSource kernel, const KMeansShape& shape,
                          const std::string& search) {
  const KernelSource cost = plan_step(kmeans::Step::measure_cost, shape);
  kernel.name = "kmeans::IterateFits";
  kernel.source += cost.source + "#include \"kernels/kmeans/batch/iterate.hpp\"\n";
  kernel.type =
      concat("smalt::kmeans::IterateFits<", work_of(shape), ", ", search, ", ", cost.type, ">");
  return kernel;
}

}  // namespace

KernelSource seed_in_registers(const KMeansShape& shape) {
  // Up to this many clusters, the usual number of trials and the last seed are eight points at
  // most.
  constexpr int kClustersOfEightPoints = 403;
  const int quads = shape.clusters <= kClustersOfEightPoints ? 2 : 3;
  const int width = shape.columns > 4 && quads == 2 ? 8 : 4;
  return {.name = "kmeans::SeedGreedily",
          .variant = "registers",
          .type = concat("smalt::kmeans::SeedGreedily<", work_of(shape),
                         ", smalt::cuda::TryInRegisters<", work_of(shape), ", ", width, ", ", quads,
                         ">>"),
          .source =
              "#include \"backends/cuda/kmeans/batch/seeding.cuh\"\n"
              "#include \"kernels/kmeans/batch/seeding.hpp\"\n",
          .group_size = kSearchThreads,
          .groups_per_unit = shape.work == DType::float64 ? 1 : 2};
}

KernelSource iterate_directly(const KMeansShape& shape, const DirectPlan& search) {
  return iterate_with(
      search.search, shape,
      concat("smalt::kmeans::NativeSteps<", work_of(shape), ", ", search.search.type, ">"));
}

std::optional<BatchTensorPlan> plan_batch_tensor(const Gpu& gpu, const KMeansShape& shape,
                                                 i64 rows) {
  // A batch shares the launches of this search, so it pays from fewer columns than in a single fit.
  constexpr int kFewestColumns = 5;
  constexpr int kFewestClusters = 128;
  constexpr i64 kFewestRows = 4096;
  KMeansShape planned = shape;
  planned.shuns_direct =
      shape.columns >= kFewestColumns && shape.clusters >= kFewestClusters && rows >= kFewestRows;
  std::optional<TensorPlan> plan = plan_tensor(gpu, planned);
  if (!plan) return std::nullopt;

  const std::string header = "#include \"backends/cuda/kmeans/batch/tensor.cuh\"\n";
  const auto for_each_fit = [&](KernelSource& kernel, const char* step) {
    kernel.source += header;
    kernel.type = concat("smalt::cuda::ForEachFit<", work_of(shape),
                         ", smalt::cuda::TensorStep::", step, ", ", kernel.type, ">");
  };
  for_each_fit(plan->round_rows, "round_rows");
  for_each_fit(plan->round_centres, "round_centres");
  for_each_fit(plan->search, "search");
  for_each_fit(plan->resolve, "resolve");
  const KernelSource bounds{.variant = "teams",
                            .source = header,
                            .group_size = kSearchThreads,
                            .groups_per_unit = shape.work == DType::float64 ? 2 : 3};
  return BatchTensorPlan{*plan, iterate_with(bounds, shape, "smalt::cuda::SearchedElsewhere")};
}

}  // namespace smalt::cuda
