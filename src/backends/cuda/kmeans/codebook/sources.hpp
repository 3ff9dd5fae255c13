// The sources of the tuned Codebook kernels. Writing them needs no GPU.
#pragma once

#include "smalt/backend/tuned_codebook.hpp"

namespace smalt::cuda {

// What the kernels that read rows are compiled for.
struct RowForm {
  DType work;  // float32 or float64.
  DType rows;
  int few_columns;  // The width, if a loop over it would cost more than its work; else 0.
  bool is_contiguous;
  bool has_quads;   // The width is a multiple of four.
  bool is_aligned;  // Four values of a row can be one load.
  int lanes;        // That share a distance.

  static RowForm of(DType work, const Matrix& rows);
  // Those that round a point for the filter. A few write whole sectors; a warp suits a wide one.
  int rounding_lanes() const { return lanes == 32 ? 32 : 4; }
  auto operator<=>(const RowForm&) const = default;
};

KernelSource search_source(kmeans::SearchStep step, const RowForm& form);
// RoundToHalves, for ScoreTiles.
KernelSource rounding_source(const RowForm& form, bool of_centres);
KernelSource score_source(int tile);

}  // namespace smalt::cuda
