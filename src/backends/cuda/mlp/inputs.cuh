// From the caller's rows to the fused MLP's first operand.
#pragma once

#include "backends/cuda/mlp/rows.cuh"

namespace smalt::cuda {

template <MlpPlan P>
using InputRows = Rows<P.input, P.in(0), P.in_run(0)>;

// Makes the first layer's left operand: applies the Identity encoding, pads with ones, and
// rounds. It also looks for inputs too tiny for float16; see nn::TinyInputs.
template <MlpPlan P>
SMALT_INLINE Fragment<P.in(0)> input_fragment(const nn::MlpPass& pass, int first_row,
                                              typename InputRows<P>::Elements& raw,
                                              float& largest_input) {
  using T = typename Storage<P.shape.precision>::type;
  constexpr int kIn = P.in(0);
  const InputRows<P> rows(pass.input, first_row);
  rows.arrange(raw);
  Fragment<kIn> input;
  float largest[2] = {};
  SMALT_UNROLL
  for (int i = 0; i < kIn / 2; i += 2) {
    // This must not be a constant: ptxas 13.0 sets the registers of a GEMM's constant operands
    // only after stmatrix has stored them.
    const float pad = rows.has_row(i) ? nn::InputMap::kPad : 0;
    const auto value = [&](int at) {
      const float x = raw[at];
      return !InputRows<P>::has_column(at) ? pad : P.maps_input ? pass.map(x) : x;
    };
    if constexpr (P.input.dtype == P.shape.precision && !P.maps_input) {
      const u32 pad_bits = T(pad).bits;
      input.pair[i / 2] = (InputRows<P>::has_column(i) ? raw[i].bits : pad_bits) |
                          (InputRows<P>::has_column(i + 1) ? raw[i + 1].bits : pad_bits) << 16;
    } else {
      input.pair[i / 2] = pack<T>(value(i), value(i + 1));
    }
    for (int at = i; at < i + 2; ++at) {
      if (InputRows<P>::has_column(at))
        largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], abs(value(at)));
    }
  }
  if constexpr (P.measures_inputs())
    largest_input = fmaxf(largest_input, fmaxf(largest[0], largest[1]));
  if constexpr (P.tiny_inputs() == nn::TinyInputs::by_row && !P.receives) {
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (nn::is_tiny(largest_in_quad(largest[half]))) input.pair[half] = kTwoNans;
    }
  }
  return input;
}

}  // namespace smalt::cuda
