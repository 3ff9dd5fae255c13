// nn::MapColumns in vectors, for rows of floats.
#pragma once

#include <algorithm>

#include "backends/cpu/linalg/operand.hpp"
#include "kernels/nn/elementwise.hpp"
#include "smalt/backend/workspace.hpp"

namespace smalt::cpu {

struct MapRows {
  static constexpr const char* kVariant = "vector";

  nn::MapColumns task;

  // Leaves other matrices to the portable kernel.
  static void launch(const nn::Workspace& workspace, const nn::MapColumns& task) {
    const auto has_float_rows = [](const Matrix& matrix) {
      return matrix.dtype == DType::float32 && matrix.column_stride == 1;
    };
    const i64 size = task.to.rows * task.to.columns;
    has_float_rows(task.to) && (task.from.columns == 0 || has_float_rows(task.from))
        ? workspace.launch_items(MapRows{task}, size, 1)
        : workspace.launch_items(task, size);
  }

  void operator()(Group& group) const {
    const nn::InputMap map = task.map;
    const i64 given = min(task.from.columns, task.to.columns);
    const i64 share = ceil_div(task.to.rows, group.count());
    const i64 end = min((group.index() + 1) * share, task.to.rows);
    for (i64 row = group.index() * share; row < end; ++row) {
      const auto* const from = static_cast<const float*>(task.from.data);
      float* const to = static_cast<float*>(task.to.data) + row * task.to.row_stride;
      const i64 first = row * task.from.row_stride;
      for (i64 i = 0; i < given; ++i) to[i] = nn::finite_or_nan(map(from[first + i]));
      std::fill(to + given, to + task.to.columns, task.pad);
      round_all_digits(task.precision, to, task.to.columns);
    }
  }
};

}  // namespace smalt::cpu
