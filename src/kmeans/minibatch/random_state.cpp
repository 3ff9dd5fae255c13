#include "smalt/random_state.hpp"

#include <bit>

namespace smalt {

RandomState::RandomState(u32 seed) {
  key[0] = seed;
  for (u32 i = 1; i < kWords; ++i) key[i] = 1812433253U * (key[i - 1] ^ key[i - 1] >> 30) + i;
}

i64 RandomState::below(i64 count) {
  if (count == 1) return 0;
  const u64 mask = std::bit_ceil(static_cast<u64>(count)) - 1;
  while (true) {
    if (const auto drawn = static_cast<i64>(next() & mask); drawn < count) return drawn;
  }
}

void RandomState::twist() {
  constexpr u32 kLag = 397;
  const auto renew = [&](u32 at, u32 following, u32 lagged) {
    const u32 joined = (key[at] & 0x80000000U) | (key[following] & 0x7fffffffU);
    key[at] = key[lagged] ^ joined >> 1 ^ (joined & 1) * 0x9908b0dfU;
  };
  for (u32 at = 0; at < kWords - kLag; ++at) renew(at, at + 1, at + kLag);
  for (u32 at = kWords - kLag; at < kWords - 1; ++at) renew(at, at + 1, at + kLag - kWords);
  renew(kWords - 1, 0, kLag - 1);
  position = 0;
}

}  // namespace smalt
