// From a grid's config to its levels. Checkpoints depend on every rounding here.
#pragma once

#include <vector>

#include "kernels/nn/grid_cell.hpp"
#include "nn/encoding/encoding.hpp"

namespace smalt::nn {

struct GridLayout {
  GridLayout(const Config& config, int inputs, GridType default_type);

  i64 entries() const { return levels.back().first_entry + levels.back().entries; }

  int dims;
  int features;
  Interpolation interpolation;
  bool stochastic;
  GridOrigin origin;
  std::vector<GridLevel> levels;
  bool indexing_is_ambiguous = false;
};

}  // namespace smalt::nn
