// A layer's activation over jets that lie in memory, or its transpose.
#pragma once

#include <algorithm>

#include "backends/cpu/linalg/operand.hpp"
#include "backends/cpu/mlp/activations.hpp"

namespace smalt::cpu {

// An array for each component.
struct JetArrays {
  float* of[nn::JetForm::kMaxComponents] = {};
};

struct ChainRule {
  static constexpr const char* kVariant = "vector";
  static constexpr int kPiece = 256;

  nn::Activation kind;
  nn::JetForm form;
  i64 size;
  JetArrays sums;
  JetArrays gradient;  // Of the activations. If absent, the result is they, and else the deltas.
  JetArrays result;
  DType rounding = DType::float32;  // Of the activations' values.
  // Optional: TapePlanes::ratios, for the last `scaled` gradients, whose rows have `units` values.
  const float* ratios = nullptr;
  int scaled = 0;
  int units = 0;

  void operator()(Group& group) const {
    constexpr int kComponents = nn::JetForm::kMaxComponents;
    alignas(kVectorBytes) float derivatives_and_sums[(kMostDerivatives + kComponents) * kPiece];
    alignas(kVectorBytes) float staged[kComponents * kPiece];
    float* const z = derivatives_and_sums + kMostDerivatives * kPiece;
    const bool backward = gradient.of[0] != nullptr;
    const i64 share = round_up(ceil_div(size, group.count()), kPiece);
    const i64 end = min((group.index() + 1) * share, size);
    for (i64 first = group.index() * share; first < end; first += kPiece) {
      const i64 count = min(end - first, i64{kPiece});
      const auto gather = [&](const JetArrays& from, float* to) {
        for (int c = 0; c < form.components(); ++c, to += kPiece) {
          std::fill(std::copy_n(from.of[c] + first, count, to), to + kPiece, 0.F);
        }
      };
      gather(sums, z);
      differentiate_in_place(kind, form.order() + int{backward}, z, kPiece);
      if (backward) {
        gather(gradient, staged);
        for (int i = 0; ratios != nullptr && i < scaled; ++i) {
          scale_rows(staged + (form.components() - 1 - i) * kPiece, first, count, i + 1);
        }
        pull_back_jets(form, z, staged, kPiece);
      } else {
        push_forward_jets(form, z, staged, kPiece);
        round_all_digits(rounding, staged, kPiece);
      }
      for (int c = 0; c < form.components(); ++c) {
        std::copy_n(staged + c * kPiece, count, result.of[c] + first);
      }
    }
  }

 private:
  void scale_rows(float* piece, i64 first, i64 count, float times) const {
    for (i64 row = first / units, i = 0; i < count; ++row) {
      const float factor = ratios[row] * times;
      for (const i64 end = min((row + 1) * units - first, count); i < end; ++i) piece[i] *= factor;
    }
  }
};

}  // namespace smalt::cpu
