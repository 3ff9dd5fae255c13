// The sources of the tuned Codebook kernels. Writing them needs no GPU.
#pragma once

#include "smalt/backend/tuned_codebook.hpp"

namespace smalt::cuda {

// What the kernels that read rows are compiled for.
struct RowForm {
  DType work;  // float32 or float64.
  DType rows;
  bool is_contiguous;
  int lanes;  // That share a distance.

  static RowForm of(DType work, const Matrix& rows);
  auto operator<=>(const RowForm&) const = default;
};

KernelSource search_source(kmeans::SearchStep step, const RowForm& form);
// RoundToHalves, for ScoreTiles.
KernelSource rounding_source(DType work, int lanes, bool of_centres);
KernelSource score_source(int tile);

}  // namespace smalt::cuda
