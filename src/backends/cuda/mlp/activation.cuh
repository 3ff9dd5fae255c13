// Hidden layers' activations, with as much accuracy as the model's precision keeps.
#pragma once

#include "backends/cuda/ptx/quick_float.cuh"
#include "kernels/nn/mlp_jets.hpp"

namespace smalt::cuda {

template <DType Precision, int Order>
SMALT_INLINE nn::Derivatives<Order> differentiate_hidden(nn::Activation kind, float sum) {
  if constexpr (Precision != DType::float32) {
    return nn::differentiate<Order>(kind, QuickFloat(sum));
  } else {
    if (kind != nn::Activation::sine) return nn::differentiate<Order>(kind, sum);
    // In half turns, sines need none of the long code for huge angles. The conversion rounds the
    // angle by no more than its sum has been rounded already.
    float wave[2];
    sincospif(sum * 0.318309886F, &wave[0], &wave[1]);
    nn::Derivatives<Order> f;
    SMALT_UNROLL
    for (int k = 0; k <= Order; ++k) f.of_order[k] = k < 2 ? wave[k] : -wave[k - 2];
    return f;
  }
}

}  // namespace smalt::cuda
