// The chain rule at a wide MLP's output activation, where every component's sums are in memory.
#pragma once

#include "backends/cuda/mlp/wide/arguments.cuh"

namespace smalt::cuda {

struct ActivateOutputJets {
  static constexpr const char* kHeader = "backends/cuda/mlp/wide/output_jets.cuh";

  Redo redo;
  nn::JetForm form;
  nn::Activation activation;
  bool backward;
  nn::Components sums;
  nn::Components upstream;
  nn::Components result;  // The outputs, or backward the gradient with respect to the sums.

  void operator()(Group& group) const {
    if (redo.is_needless()) return;
    const i64 columns = sums.of[0].columns;
    for (const i64 item : group.items(sums.of[0].rows * columns)) {
      const i64 row = item / columns;
      const i64 column = item - row * columns;
      float z[kMostComponents] = {};
      float y[kMostComponents] = {};
      for (int c = 0; c < form.components(); ++c) {
        z[c] = sums.of[c].load(row, column);
        if (upstream.has(c)) y[c] = upstream.of[c].load(row, column);
      }
      const nn::Derivatives<3> f = nn::differentiate<3>(activation, z[0]);
      backward ? nn::pull_back(form, f.of_order, z, y) : nn::push_forward(form, f.of_order, z, y);
      for (int c = 0; c < form.components(); ++c) {
        if (result.has(c)) result.of[c].store(row, column, y[c]);
      }
    }
  }
};

}  // namespace smalt::cuda
