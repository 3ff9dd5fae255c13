// The end of a fused MLP's launch, where each block writes its partial sum.
#pragma once

#include "backends/cuda/mlp/weights.cuh"

namespace smalt::cuda {

// Adds up the warpgroups' gradients and losses in a fixed order, and writes them as the block's
// partial sum, for nn::SumPartials.
template <MlpPlan P, class Gradients>
SMALT_INLINE void write_partial(View<float> partials, int warpgroup, Gradients& gradients,
                                float unscale, float loss) {
  constexpr i64 kStride = P.shape.partial_stride();
  constexpr i64 kLossAt = P.shape.parameter_count();
  constexpr bool kEven = P.shape.widths_are_multiples_of(2);
  constexpr int kOthers = P.warpgroups - 1;
  float* of_warp = reinterpret_cast<float*>(spare_shared_memory()) + 32;
  // Each warp sums its loss.
  for (int distance = 16; distance > 0; distance /= 2) loss += __shfl_xor_sync(~0U, loss, distance);
  if (lane() == 0) of_warp[threadIdx.x / 32] = loss;
  __syncthreads();  // Nobody needs the tiles or the weights any more.

  // All warpgroups but the first leave their gradients in shared memory, unscaled.
  float2* exchange = shared_at<float2>(0) + threadIdx.x;
  if (warpgroup > 0) {
    gradients.for_each_pair([&](float first, float second, auto /*place*/) {
      exchange[-kWarpgroupSize] = {first * unscale, second * unscale};
      exchange += kOthers * kWarpgroupSize;
    });
  }
  __syncthreads();
  if (warpgroup > 0) return;

  // The first adds them to its own, and stores each total at its parameter's index.
  float* partial = partials.data() + Block<P>::index() * kStride;
  gradients.for_each_pair([&](float first, float second, auto place) {
    float2 total{first * unscale, second * unscale};
    SMALT_UNROLL
    for (int other = 0; other < kOthers; ++other, exchange += kWarpgroupSize) {
      total = {total.x + exchange->x, total.y + exchange->y};
    }
    if (kEven && place.stride == 1 && place.count == 2) {
      *reinterpret_cast<float2*>(partial + place.own + place.offset) = total;
    } else {
      if (place.count > 0) (partial + place.own)[place.offset] = total.x;
      if (place.count > 1) (partial + place.own)[place.offset + place.stride] = total.y;
    }
  });
  if (P.sums_loss && threadIdx.x == 0) {
    for (int warp = 1; warp < 4 * P.warpgroups; ++warp) loss += of_warp[warp];
    partial[kLossAt] = loss;
  }
}

}  // namespace smalt::cuda
