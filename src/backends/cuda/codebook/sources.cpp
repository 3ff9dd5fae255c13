#include "backends/cuda/codebook/sources.hpp"

#include <algorithm>
#include <bit>

#include "backends/cuda/codebook/arguments.cuh"
#include "smalt/error.hpp"

namespace smalt::cuda {
namespace {

const char* type_of(DType work) { return work == DType::float64 ? "double" : "float"; }

const char* name_of(kmeans::SearchStep step) {
  switch (step) {
    case kmeans::SearchStep::scan: return "Scan";
    case kmeans::SearchStep::select_nearest: return "SelectNearest";
    case kmeans::SearchStep::report_labels: return "ReportLabels";
    default: return "SumInertia";
  }
}

}  // namespace

// distance() takes its columns 16 to a lane at a time.
RowForm RowForm::of(DType work, const Matrix& rows) {
  const auto lanes = static_cast<u32>(std::clamp<i64>(rows.columns / 16, 1, 32));
  return {work, rows.dtype, rows.column_stride == 1, static_cast<int>(std::bit_floor(lanes))};
}

KernelSource search_source(kmeans::SearchStep step, const RowForm& form) {
  KernelSource source{
      .name = concat("kmeans::", name_of(step)),
      .variant = "teams",
      .type = concat(std::boolalpha, "smalt::cuda::ForRowsOf<smalt::kmeans::", name_of(step), "<",
                     type_of(form.work), ", smalt::cuda::Lanes<", form.lanes,
                     ">>, smalt::DType::", form.rows, ", ", form.is_contiguous, ">"),
      .source = "#include \"backends/cuda/codebook/teams.cuh\"\n"};
  if (step == kmeans::SearchStep::select_nearest) {
    source.group_size = 512;
    source.groups_per_unit = 1;
  }
  return source;
}

KernelSource rounding_source(DType work, int lanes, bool of_centres) {
  return {.name = of_centres ? "kmeans::RoundCentres" : "kmeans::RoundRows",
          .variant = "fragments",
          .type = concat(std::boolalpha, "smalt::kmeans::RoundToHalves<", type_of(work),
                         ", smalt::cuda::Lanes<", lanes, ">, smalt::cuda::FragmentLayout<",
                         of_centres, ">>"),
          .source = "#include \"backends/cuda/codebook/score.cuh\"\n"};
}

KernelSource score_source(int tile) {
  return {.name = "kmeans::ScoreTiles",
          .variant = "mma.sync",
          .type = concat("smalt::cuda::ScoreTiles<", tile, ">"),
          .source = "#include \"backends/cuda/codebook/score.cuh\"\n",
          .group_size = ScoreArguments::kThreads,
          .groups_per_unit = 2};
}

}  // namespace smalt::cuda
