// Keeping a fused MLP's float16 deltas in range; docs/internals/fused-mlp.md has the reasons.
#pragma once

#include "backends/cuda/mlp/weights.cuh"

namespace smalt::cuda {

// The limit on a warpgroup's scaled float16 output deltas, and whether any delta has overflowed. It
// lives in shared memory because it is seldom used and registers are scarce.
struct DeltaRange {
  float ceiling;
  u32 overflowed;
};

SMALT_INLINE volatile DeltaRange& delta_range(int warpgroup) {
  __shared__ DeltaRange ranges[8];
  return ranges[warpgroup];
}

// A warpgroup's deltas are multiplied by a power of two, which keeps those of the last layer below
// a ceiling. A row far below the largest would then lose its digits. The weights' gradient would
// not miss them, but the row's own input gradient would. So on their way down through the layers,
// each row's deltas are also divided by its weight, a power of two that is at most 1.
//
// In bfloat16, or in a forward pass, there is nothing to do.
template <MlpPlan P>
class DeltaScale {
  using T = typename Storage<P.shape.precision>::type;
  static constexpr bool kScaled = P.backward && is_same<T, Half>;
  static constexpr float kFirstCeiling = 0x1p9F;

 public:
  SMALT_INLINE explicit DeltaScale(int warpgroup) : warpgroup_(warpgroup) {}

  // A barrier must follow.
  SMALT_INLINE void prepare() const {
    if constexpr (kScaled) set_ceiling(kFirstCeiling);
  }
  SMALT_INLINE void restart() { scale_ = kScaled ? 0x1p100F : 1; }
  SMALT_INLINE float inverse() const { return reciprocal(scale_); }

  // Takes the largest of the thread's deltas in its upper row and in its lower. If any would pass
  // the ceiling, the warpgroup's largest is brought to between an eighth and a quarter of it.
  template <class Gradients>
  SMALT_INLINE void make_room(const float (&largest)[2], Gradients& gradients) {
    if constexpr (kScaled) {
      const float own = fmaxf(largest[0], largest[1]);
      if (warpgroup_any(warpgroup_, own * scale_ > range().ceiling)) {
        const float power = power_below(largest_in_warpgroup(own));
        lower(max(0.125F * range().ceiling * reciprocal(power), 0x1p-126F), gradients);
      }
    }
    if constexpr (P.scales_rows) {
      const float factor = 8 * reciprocal(range().ceiling);
      const auto weight = [&](float of_thread) {
        return clamp(power_below(largest_in_quad(of_thread) * scale_) * factor, 0x1p-100F, 1.F);
      };
      row_weights_ = pack<BFloat16>(weight(largest[0]), weight(largest[1]));
    }
  }

  // Scales and rounds the last layer's deltas. Those of a row that does not count become zero.
  template <int N>
  SMALT_INLINE Fragment<N> apply(const Accumulator<N>& deltas, const bool (&counts)[2]) const {
    const float scales[2] = {counts[0] ? scale_ : 0, counts[1] ? scale_ : 0};
    Fragment<N> scaled;
    SMALT_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      const float boost = reciprocal(row_weight(i % 2));
      scaled.pair[i] = pack<T>(deltas.value[2 * i] * scales[i % 2] * boost,
                               deltas.value[2 * i + 1] * scales[i % 2] * boost);
    }
    return scaled;
  }

  // The deltas at the scale that all rows share.
  template <int N>
  SMALT_INLINE Fragment<N> for_summing(Fragment<N> deltas) const {
    SMALT_UNROLL
    for (int i = 0; i < N / 4 && P.scales_rows; ++i) {
      const float weight = row_weight(i % 2);
      deltas.pair[i] = multiply_pairs(deltas.pair[i], pack<Half>(weight, weight));
    }
    return deltas;
  }

  // From the inputs' gradient, which is then multiplied by `factor`.
  template <int N>
  SMALT_INLINE void remove(Accumulator<N>& gradient, float factor) const {
    SMALT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      gradient.value[i] = gradient.value[i] * (inverse() * row_weight(i / 2 % 2)) * factor;
    }
    // Every column is a sum over all of its row's deltas, so one shows whether any overflowed.
    if constexpr (kScaled) note_overflow(!is_finite(0 * gradient.value[0] * gradient.value[2]));
  }

  // An overflow in relayed deltas must be noticed here, where starting again with a lower ceiling
  // can cure it; the receiver could not.
  template <int N>
  SMALT_INLINE void send(RelayedScales& scales, const Fragment<N>& deltas) const {
    if constexpr (kScaled) {
      if (thread_in_warpgroup() == 0) scales.tile = scale_;
      if constexpr (!P.receives) send_row_weights(scales);
      u32 zeros = 0;
      SMALT_UNROLL
      for (const u32 pair : deltas.pair) zeros = propagate_nan(zeros, pair);
      note_overflow((zeros & 0x7fff7fffU) != 0);
    }
  }

  // They never change, so a launch that receives them sends them on at once, and saves a register.
  SMALT_INLINE void send_row_weights(RelayedScales& scales) const {
    if (P.scales_rows && threadIdx.x % 4 == 0) scales.rows[quad()] = row_weights_;
  }

  // If the sender's scale is lower than ours, we adopt it, reduced by as much as our ceiling has
  // been. The deltas are then converted to our scale.
  template <int N, class Gradients>
  SMALT_INLINE void receive(const RelayedScales& scales, Fragment<N>& deltas,
                            Gradients& gradients) {
    if constexpr (P.scales_rows) row_weights_ = scales.rows[quad()];
    if constexpr (kScaled) {
      const float given = __shfl_sync(~0U, scales.tile, 0);
      const float allowed = max(given * (range().ceiling / kFirstCeiling), 0x1p-126F);
      if (allowed < scale_) lower(allowed, gradients);
      if (given != scale_) {
        const float ratio = scale_ * reciprocal(given);
        SMALT_UNROLL
        for (u32& pair : deltas.pair) {
          pair = pack<T>(unpack<T>(pair, 0) * ratio, unpack<T>(pair, 1) * ratio);
        }
      }
    }
  }

  // Only the output deltas are kept below the ceiling, so large weights can still make a hidden
  // layer's overflow. If that has happened though the loss is finite, this lowers the ceiling and
  // returns true, and the warpgroup does all of its tiles again.
  template <class Gradients>
  SMALT_INLINE bool lowers_ceiling(Gradients& gradients, float& loss) const {
    constexpr float kLowestCeiling = 0x1p-12F;
    if constexpr (!kScaled) return false;
    float zero = 0;
    gradients.for_each_pair([&](float first, float second, auto place) {
      if (place.count > 0) zero += 0 * first;
      if (place.count > 1) zero += 0 * second;
    });
    note_overflow(!is_finite(zero));
    const float ceiling = range().ceiling * 0x1p-7F;
    if (warpgroup_any(warpgroup_, !is_finite(loss))) return false;
    if (!warpgroup_any(warpgroup_, range().overflowed != 0)) return false;
    if (ceiling < kLowestCeiling) {
      loss = nn::quiet_nan();  // Leaves it to float32.
      return false;
    }
    set_ceiling(ceiling);
    warpgroup_barrier(warpgroup_);
    return true;
  }

 private:
  // Unsigned, since a signed index would cost the widest plans a register that they lack.
  static SMALT_INLINE u32 quad() { return threadIdx.x % 128 / 4; }

  SMALT_INLINE volatile DeltaRange& range() const { return delta_range(warpgroup_); }

  // Of the thread's upper (0) or lower (1) row.
  SMALT_INLINE float row_weight(int half) const {
    return P.scales_rows ? unpack<BFloat16>(row_weights_, half) : 1;
  }

  // The bits of floats that are not negative order as integers do.
  SMALT_INLINE float largest_in_warpgroup(float own) const {
    u32* all = spare_shared_memory() + 4 * warpgroup_;
    const u32 of_warp = __reduce_max_sync(~0U, bit_cast<u32>(own));
    if (lane() == 0) all[warp_in_warpgroup()] = of_warp;
    warpgroup_barrier(warpgroup_);
    return bit_cast<float>(max(max(all[0], all[1]), max(all[2], all[3])));
  }

  // The gradients so far were summed at the old scale, so they are converted to the new one.
  template <class Gradients>
  SMALT_INLINE void lower(float scale, Gradients& gradients) {
    const float ratio = scale * inverse();
    scale_ = scale;
    gradients.for_each_pair([&](float& first, float& second, auto /*place*/) {
      first *= ratio;
      second *= ratio;
    });
    gradients.fence_all();
  }

  SMALT_INLINE void set_ceiling(float ceiling) const {
    if (thread_in_warpgroup() != 0) return;
    range().ceiling = ceiling;
    range().overflowed = 0;
  }

  // A predicated store, with no branch.
  SMALT_INLINE void note_overflow(bool overflowed) const {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], 1;}" ::"r"(
                     shared_address(const_cast<u32*>(&range().overflowed))),
                 "r"(u32{overflowed})
                 : "memory");
  }

  int warpgroup_;
  float scale_ = 1;
  u32 row_weights_ = 0;  // The thread's two, as bfloat16.
};

}  // namespace smalt::cuda
