// What the CPU's MLPs leave on a Tape: the results of their GEMMs, which later passes need not
// repeat. docs/internals/cpu.md explains.
#pragma once

#include "kernels/nn/mlp_jets.hpp"
#include "smalt/module.hpp"

namespace smalt::cpu {

// A plane has a float for each unit of each row. The first few of each kind are known, and the pass
// fills the next one if that is present.
struct TapePlanes {
  float* sums[3] = {};       // Of components 0 and 1.
  float* gradients[3] = {};  // Of the activations, in the last component and the one before it.
  int known_sums = 0;
  int known_gradients = 0;
  // Optional; see parallel_directions.hpp. The pass then wants gradient i times (i + 1) times each
  // row's ratio, since its one first derivative stands for both.
  const float* ratios = nullptr;

  static i64 bytes(i64 plane_floats, int segment) {
    return plane_floats * (segment == 2 ? 2 : 1) * i64{sizeof(float)};
  }

  static TapePlanes of(Tape tape, nn::JetForm form, bool backward) {
    const auto segments = static_cast<int>(tape.size());
    const int read = backward ? min(segments, form.order() + 1) : 0;
    TapePlanes planes{.known_sums = (read + 1) / 2, .known_gradients = max(read - 1, 0)};
    if (segments > 0) planes.sums[0] = tape[0].as<float>().data();
    if (segments > 1) planes.gradients[0] = tape[1].as<float>().data();
    if (segments > 2) {
      const View<float> both = tape[2].as<float>();
      planes.sums[1] = both.data();
      planes.gradients[1] = both.data() + both.size() / 2;
    }
    return planes;
  }
};

// One more than the last that is present. The rest need no GEMM either.
inline int components_present(const nn::Components& all) {
  int count = nn::JetForm::kMaxComponents;
  while (count > 0 && !all.has(count - 1)) --count;
  return count;
}

}  // namespace smalt::cpu
