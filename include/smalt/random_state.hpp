// The random numbers of numpy.random.RandomState, which scikit-learn draws from.
#pragma once

#include <array>

#include "smalt/export.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt {

// The Mersenne Twister. Unlike std::mt19937 it shows its state, which can so be exchanged with
// NumPy's get_state and set_state.
struct SMALT_API RandomState {
  static constexpr u32 kWords = 624;

  explicit RandomState(u32 seed = 0);

  u32 next() {
    if (position >= kWords) twist();
    u32 word = key[position++];
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680U;
    word ^= word << 15 & 0xefc60000U;
    return word ^ word >> 18;
  }

  // As random_sample(): in [0, 1).
  double uniform() {
    const i64 upper = next() >> 5;
    return static_cast<double>(upper << 26 | next() >> 6) * 0x1p-53;
  }

  // As randint(count), for a count from 1 to 2^32.
  i64 below(i64 count);

  std::array<u32, kWords> key{};
  u32 position = kWords;

 private:
  void twist();
};

}  // namespace smalt
