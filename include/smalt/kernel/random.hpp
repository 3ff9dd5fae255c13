// Random numbers from the counter-based generator Philox-4x32-10 (Salmon et al., 2011). They depend
// on the seed and the counter alone, so not on the device or on which member draws them.
#pragma once

#include "smalt/kernel/math.hpp"
#include "smalt/kernel/view.hpp"

namespace smalt {

struct PhiloxBlock {
  u32 word[4];

  SMALT_INLINE PhiloxBlock(u64 seed, u64 low, u64 high = 0)
      : word{static_cast<u32>(low), static_cast<u32>(low >> 32), static_cast<u32>(high),
             static_cast<u32>(high >> 32)} {
    SMALT_UNROLL
    for (u32 round = 0; round < 10; ++round) {
      const u64 first = u64{0xd2511f53} * word[0];
      const u64 second = u64{0xcd9e8d57} * word[2];
      word[0] =
          static_cast<u32>(second >> 32) ^ word[1] ^ (static_cast<u32>(seed) + round * 0x9e3779b9U);
      word[2] = static_cast<u32>(first >> 32) ^ word[3] ^
                (static_cast<u32>(seed >> 32) + round * 0xbb67ae85U);
      word[1] = static_cast<u32>(second);
      word[3] = static_cast<u32>(first);
    }
  }

  SMALT_INLINE u64 wide(int i) const { return u64{word[2 * i]} << 32 | word[2 * i + 1]; }
};

// One item's numbers in one launch. Of the counter, `item` and `launch` get 48 bits each, and the
// other 32 count blocks.
class RandomGenerator {
 public:
  SMALT_INLINE RandomGenerator(u64 seed, u64 item, u64 launch = 0)
      : seed_(seed),
        low_(launch << 32),
        high_(item << 16 | (launch >> 32 & 0xffff)),
        block_(seed_, low_, high_) {}

  SMALT_INLINE u32 bits() {
    if (left_ == 0) {
      block_ = PhiloxBlock(seed_, ++low_, high_);
      left_ = 4;
    }
    --left_;
    // Shifted rather than indexed, so that the words stay in registers.
    const u32 next = block_.word[0];
    SMALT_UNROLL
    for (int i = 0; i < 3; ++i) block_.word[i] = block_.word[i + 1];
    return next;
  }

  // In [0, 1).
  SMALT_INLINE float uniform() { return static_cast<float>(bits() >> 8) * 0x1p-24F; }

  // In [0, count), for a positive count. Each value's chance is off by less than 2^-64.
  SMALT_INLINE i64 below(i64 count) {
    const u64 high = bits();
    return static_cast<i64>((high << 32 | bits()) % static_cast<u64>(count));
  }

  // Of mean 0 and variance 1, by the Box-Muller transform.
  SMALT_INLINE float normal() {
    const float radius = sqrt(-2 * log(1 - uniform()));
    return radius * cos(6.28318531F * uniform());
  }

 private:
  u64 seed_;
  u64 low_;
  u64 high_;
  PhiloxBlock block_;
  int left_ = 4;
};

// A kernel's member for a smalt.RandomSource. The count of launches is in device memory, so that
// each replay of a graph draws new numbers.
struct RandomSource {
  View<const u64> seed_and_launch;

  SMALT_INLINE RandomGenerator generator(i64 item) const {
    return {seed_and_launch[0], static_cast<u64>(item), seed_and_launch[1]};
  }
};

}  // namespace smalt
