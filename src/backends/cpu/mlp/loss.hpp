// The loss of a strip of 16 rows, in vectors.
#pragma once

#include "backends/cpu/linalg/strips.hpp"
#include "backends/cpu/simd/vector.hpp"
#include "kernels/nn/loss.hpp"

namespace smalt::cpu {

// Both arrays have 16 lanes for each output, of which the first `rows` count. Replaces the targets
// by the loss's gradient, and adds to each lane's loss.
__attribute__((noinline)) inline void differentiate_loss(nn::Loss kind, int outputs, int rows,
                                                         const float* __restrict predictions,
                                                         float* __restrict targets,
                                                         float* __restrict losses) {
  using enum nn::Loss;
  float brightness[kStripWidth] = {};
  for (int lane = 0; kind == relative_l2_luminance && lane < kStripWidth; ++lane) {
    brightness[lane] =
        nn::luminance(outputs, [&](int c) { return predictions[c * kStripWidth + lane]; });
  }
  const auto apply = [&](nn::Loss constant) __attribute__((always_inline)) {
    for (int c = 0; c < outputs; ++c, predictions += kStripWidth, targets += kStripWidth) {
      SMALT_VECTOR_LOOP
      for (int lane = 0; lane < kStripWidth; ++lane) {
        const nn::LossTerm term =
            nn::loss_term(constant, predictions[lane], targets[lane], brightness[lane]);
        losses[lane] += lane < rows ? term.value : 0.F;
        targets[lane] = lane < rows ? term.gradient : 0.F;
      }
    }
  };
  // The usual kinds are passed as constants, so that their loops vectorise.
  switch (kind) {
    case l2: return apply(l2);
    case relative_l2: return apply(relative_l2);
    default: return apply(kind);
  }
}

}  // namespace smalt::cpu
