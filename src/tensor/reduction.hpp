// Launching Reduce.
#pragma once

#include "tensor/choice.hpp"

namespace smalt::tensor {

// The lines of `shape` run along the dimensions in which `per_line` has size 1, or lacks.
struct Lines {
  Statistic statistic = Statistic::fold;
  Fold fold = Fold::sum;
  Function function = kFunction<Copy>;
  DType type = DType::float32;
  Dims shape;  // Not empty.
  Dims per_line;
  LineSettings<double> settings;
};
void launch_lines(const Queue& queue, const Lines& lines, const Tensor& result, Inputs inputs);

}  // namespace smalt::tensor
