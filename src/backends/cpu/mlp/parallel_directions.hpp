// A loss on a Laplacian reaches the MLP as mixed derivatives along two directions, of which the
// second is the first times a ratio for each row. That is the ratio times a pure second derivative,
// which takes three components for four, and needs less than the tape already has.
#pragma once

#include "backends/cpu/linalg/strips.hpp"
#include "backends/cpu/mlp/tape.hpp"
#include "smalt/backend/workspace.hpp"
#include "smalt/graph.hpp"

namespace smalt::cpu {

// Finds the ratios, and multiplies the upstream gradient by them.
struct FindRatios {
  static constexpr const char* kVariant = "fused";

  Matrix first;
  Matrix second;
  Matrix upstream;
  View<float> ratios;
  Matrix scaled;
  View<u32> failed;  // One word, which is set unless every row's directions are exactly parallel.

  void operator()(Group& group) const {
    for (const i64 row : group.items(first.rows)) {
      i64 pivot = 0;
      while (pivot + 1 < first.columns && first.load(row, pivot) == 0) ++pivot;
      const float ratio = ratios[row] = second.load(row, pivot) / first.load(row, pivot);
      for (i64 c = 0; c < first.columns; ++c) {
        if (ratio * first.load(row, c) == second.load(row, c)) continue;
        group.atomic_max(failed, 0, 1);
        return;
      }
      for (i64 c = 0; c < upstream.columns; ++c)
        scaled.store(row, c, ratio * upstream.load(row, c));
    }
  }
};

// Rewrites a backward pass whose directions are parallel, and returns the ratios, with zeros up to
// a whole strip. Otherwise it returns null.
inline const float* merge_parallel_directions(nn::Workspace& workspace, nn::JetPass& pass) {
  // A replay could have other directions.
  if (!pass.form.mixed || Recorder::current() != nullptr) return nullptr;
  if (!pass.input.has(1) || !pass.input.has(2) || pass.input.has(3) || !pass.output.has(3) ||
      pass.output.has(1) || pass.output.has(2) || components_present(pass.input_gradient) > 1) {
    return nullptr;
  }
  const i64 rows = pass.rows_each();
  const View<float> ratios = workspace.zeros<float>(round_up(rows, kStripWidth));
  const Matrix scaled = workspace.matrix(rows, pass.output.of[3].columns);
  u32 failed = 0;
  workspace.launch_items(
      FindRatios{
          pass.input.of[1], pass.input.of[2], pass.output.of[3], ratios, scaled, {&failed, 1}},
      rows, 16 * (pass.input.columns() + scaled.columns));
  if (failed != 0) return nullptr;
  pass.form = {.firsts = 1, .seconds = 1};
  pass.input.of[2] = pass.output.of[3] = {};
  pass.output.of[2] = scaled;
  return ratios.data();
}

}  // namespace smalt::cpu
