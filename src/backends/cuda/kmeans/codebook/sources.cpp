#include "backends/cuda/kmeans/codebook/sources.hpp"

#include <algorithm>
#include <bit>

#include "backends/cuda/kmeans/codebook/arguments.cuh"
#include "smalt/error.hpp"

namespace smalt::cuda {
namespace {

const char* type_of(DType dtype) {
  switch (dtype) {
    case DType::float64: return "double";
    case DType::float16: return "smalt::Half";
    case DType::bfloat16: return "smalt::BFloat16";
    case DType::uint8: return "smalt::u8";
    default: return "float";
  }
}

std::string team_of(const RowForm& form) {
  if (!form.has_quads) return concat("smalt::cuda::Lanes<", form.lanes, ">");
  return concat("smalt::cuda::QuadLanes<", form.lanes, ", ",
                form.is_aligned ? type_of(form.rows) : "void", ">");
}

// All but the smallest widths stay variables, so a new one seldom needs compiling.
std::string for_rows(const std::string& type, const RowForm& form) {
  return concat(std::boolalpha, "smalt::cuda::Specialised<", type, ", smalt::DType::", form.rows,
                ", ", form.few_columns, ", ", form.is_contiguous, ">");
}

const char* name_of(kmeans::SearchStep step) {
  switch (step) {
    case kmeans::SearchStep::scan: return "Scan";
    case kmeans::SearchStep::select_few:
    case kmeans::SearchStep::select_many: return "SelectNearest";
    case kmeans::SearchStep::report_labels: return "ReportLabels";
    default: return "SumInertia";
  }
}

}  // namespace

RowForm RowForm::of(DType work, const Matrix& rows) {
  constexpr i64 kMostFewColumns = 4;
  const i64 load_bytes = std::min(4 * size_of(rows.dtype), 16);
  const bool is_contiguous = rows.column_stride == 1;
  const bool has_quads = rows.columns % 4 == 0;
  const bool is_aligned = is_contiguous && has_quads &&
                          reinterpret_cast<std::uintptr_t>(rows.data) % load_bytes == 0 &&
                          rows.row_stride * size_of(rows.dtype) % load_bytes == 0;
  const auto blocks = static_cast<u32>(ceil_div(rows.columns, kmeans::kSquaresPerBlock));
  return {work,
          rows.dtype,
          rows.columns <= kMostFewColumns ? static_cast<int>(rows.columns) : 0,
          is_contiguous,
          has_quads,
          is_aligned,
          static_cast<int>(std::min(std::bit_ceil(blocks), 32U))};
}

KernelSource search_source(kmeans::SearchStep step, const RowForm& form) {
  using enum kmeans::SearchStep;
  std::string type =
      concat("smalt::kmeans::", name_of(step), "<", type_of(form.work), ", ", team_of(form), ">");
  if (step == select_few) type = concat("smalt::cuda::InSharedMemory<", type, ">");
  KernelSource source{.name = concat("kmeans::", name_of(step)),
                      .variant = "teams",
                      .type = for_rows(type, form),
                      .source = "#include \"backends/cuda/kmeans/codebook/teams.cuh\"\n"};
  if (step == select_few || step == select_many) {
    // It waits on one load after another, so it wants many resident warps.
    source.group_size = 256;
    source.groups_per_unit = step == select_few && form.work == DType::float32 ? 3 : 2;
  }
  return source;
}

KernelSource rounding_source(const RowForm& form, bool of_centres) {
  const std::string type = concat(
      std::boolalpha, "smalt::kmeans::RoundToHalves<", type_of(form.work), ", smalt::cuda::Lanes<",
      form.rounding_lanes(), ">, smalt::cuda::FragmentLayout<", of_centres, ">>");
  return {.name = of_centres ? "kmeans::RoundCentres" : "kmeans::RoundRows",
          .variant = "fragments",
          .type = for_rows(type, form),
          .source = "#include \"backends/cuda/kmeans/codebook/score.cuh\"\n"};
}

KernelSource score_source(int tile) {
  return {.name = "kmeans::ScoreTiles",
          .variant = "mma.sync",
          .type = concat("smalt::cuda::ScoreTiles<", tile, ">"),
          .source = "#include \"backends/cuda/kmeans/codebook/score.cuh\"\n",
          .group_size = ScoreArguments::kThreads,
          .groups_per_unit = 2};
}

}  // namespace smalt::cuda
