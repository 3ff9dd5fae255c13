// The PCG32 generator (XSH-RR), on the stream that tiny-cuda-nn uses.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt::nn {

class Pcg32 {
 public:
  explicit constexpr Pcg32(u64 seed) : state_((kIncrement + seed) * kMultiplier + kIncrement) {}

  constexpr u32 next() {
    const auto shifted = static_cast<u32>(((state_ >> 18) ^ state_) >> 27);
    const auto turn = static_cast<u32>(state_ >> 59);
    state_ = state_ * kMultiplier + kIncrement;
    return (shifted >> turn) | (shifted << ((32 - turn) & 31));
  }

  // In [0, 1).
  constexpr float uniform() { return static_cast<float>(next() >> 9) * 0x1p-23F; }

  // Skips draws by squaring the step, which is an affine map.
  constexpr Pcg32& skip(u64 draws) {
    for (u64 multiplier = kMultiplier, increment = kIncrement; draws > 0; draws >>= 1) {
      if ((draws & 1) != 0) state_ = state_ * multiplier + increment;
      increment *= multiplier + 1;
      multiplier *= multiplier;
    }
    return *this;
  }

 private:
  static constexpr u64 kMultiplier = 6364136223846793005U;
  static constexpr u64 kIncrement = 3;

  u64 state_;
};

}  // namespace smalt::nn
