// Adding one tile's share of a layer's gradient to the block's partial sum in device memory. Each
// address is only ever added to by one thread, so the order of its sum is fixed.
#pragma once

#include "backends/cuda/mlp/jets/tile.cuh"

namespace smalt::cuda {

// `sums` is aligned to 16 bytes.
SMALT_INLINE void add_four(float* sums, float4 terms) {
#if __CUDA_ARCH__ >= 900 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ >= 1)
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(sums)),
               "f"(terms.x), "f"(terms.y), "f"(terms.z), "f"(terms.w));
#else
  const float4 old = __ldcg(reinterpret_cast<float4*>(sums));
  __stcg(reinterpret_cast<float4*>(sums),
         {old.x + terms.x, old.y + terms.y, old.z + terms.z, old.w + terms.w});
#endif
}

// sums += deltas^T * inputs, summed over every line. `sums` has Units x Columns values, in rows
// that are Pitch apart. A tile's sum is short, and goes through no further layer, so it stays on
// the tensor cores.
template <JetPlan P, int Units, int Columns, int Pitch, class Deltas, class Inputs>
SMALT_INLINE void add_weight_gradient(float* sums, int warp, Deltas deltas, Inputs inputs) {
  // A warp takes kHigh x kWide blocks of 16 x 16 at a time: as many as leave no warp idle.
  constexpr int kDown = JetPlan::padded(Units) / 16;
  constexpr int kAcross = JetPlan::padded(Columns) / 16;
  constexpr int kWide = kAcross % 2 == 0 && kDown * kAcross >= 2 * P.warps ? 2 : 1;
  constexpr int kHigh = kDown % 2 == 0 && kDown * kAcross >= 2 * kWide * P.warps ? 2 : 1;
  constexpr int kSlabs = P.tile_lines() / 8;
  constexpr bool kSplit = P.splits_products();
  constexpr bool kAligned = P.shape.widths_are_multiples_of(4);
  constexpr int kUnrolled = kSplit ? kSplitStepsUnrolled : 4;
#pragma unroll 1
  for (int task = warp; task < kDown / kHigh * (kAcross / kWide); task += P.warps) {
    const int top = task / (kAcross / kWide) * kHigh;
    const int edge = task % (kAcross / kWide) * kWide;
    // The last but one index tells a block's even columns from its odd ones.
    float totals[kHigh][kWide][2][4] = {};
#pragma unroll kUnrolled
    for (int slab = 0; slab < kSlabs; slab += 2) {
      Tf32Left left[kHigh];
      SMALT_UNROLL
      for (int i = 0; i < kHigh; ++i) {
        const Patch a = deltas.load(top + i, slab);
        const Patch b = deltas.load(top + i, slab + 1);
        left[i] = {a.value[0], a.value[2], a.value[1], a.value[3],
                   b.value[0], b.value[2], b.value[1], b.value[3]};
      }
      SMALT_UNROLL
      for (int j = 0; j < kWide; ++j) {
        const Patch a = inputs.load(edge + j, slab);
        const Patch b = inputs.load(edge + j, slab + 1);
        SMALT_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const Tf32Right right{a.value[2 * odd], a.value[2 * odd + 1], b.value[2 * odd],
                                b.value[2 * odd + 1]};
          SMALT_UNROLL
          for (int i = 0; i < kHigh; ++i)
            add_product<kSplit, false>(totals[i][j][odd], left[i], right);
        }
      }
    }

    // In each block, a thread has four adjacent columns of two units.
    SMALT_UNROLL
    for (int item = 0; item < kHigh * kWide * 2; ++item) {
      const int at = item % 2 * 2;
      const auto& [even, odd] = totals[item / 2 / kWide][item / 2 % kWide];
      const float terms[4] = {even[at], odd[at], even[at + 1], odd[at + 1]};
      const int unit = (top + item / 2 / kWide) * 16 + Patch::unit(at);
      const int column = (edge + item / 2 % kWide) * 16 + lane() % 4 * 4;
      float* own = sums + unit * Pitch + column;
      if (Units < kDown * 16 && unit >= Units) continue;
      if constexpr (kAligned) {
        if (Columns == kAcross * 16 || column < Columns) add_four(own, bit_cast<float4>(terms));
      } else {
        SMALT_UNROLL
        for (int c = 0; c < 4; ++c) {
          if (column + c < Columns) atomicAdd(own + c, terms[c]);
        }
      }
    }
  }
}

// A bias moves only the values, so only their deltas count. The last warps do this, since they are
// the likeliest to have had no weights.
template <JetPlan P, int Units, class Deltas>
SMALT_INLINE void add_bias_gradient(float* sums, int warp, Deltas deltas) {
  constexpr int kComponents = P.form.components();
#pragma unroll 1
  for (int band = P.warps - 1 - warp; band < ceil_div(Units, 16); band += P.warps) {
    float totals[2] = {};
#pragma unroll 4
    for (int group = 0; group < P.groups; ++group) {
      const Patch patch = deltas.load(band, group * kComponents);
      totals[0] += patch.value[0] + patch.value[1];
      totals[1] += patch.value[2] + patch.value[3];
    }
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      totals[half] += __shfl_xor_sync(~0U, totals[half], 1);
      totals[half] += __shfl_xor_sync(~0U, totals[half], 2);
      const int unit = band * 16 + Patch::unit(2 * half);
      if (lane() % 4 == 0 && unit < Units) atomicAdd(sums + unit, totals[half]);
    }
  }
}

}  // namespace smalt::cuda
