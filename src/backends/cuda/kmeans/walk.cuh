// All the rounds of a pool in one launch, for rows so few that a round is quicker than its
// launches.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"
#include "kernels/kmeans/seeding/walk.hpp"

namespace smalt::cuda {

// Blocks take shares of the rounds by numbered tickets, and the block that finishes a round's last
// share chooses the next round's trials. A block waits only for earlier tickets, whose holders are
// running. So it needs no cooperative launch, however few blocks other streams leave room for.
template <class Team>
struct WalkPool : kmeans::PoolWalk {
  SMALT_INLINE void operator()(Group& group) const {
    const auto shares = static_cast<u32>(group.count());
    while (true) {
      const u32 ticket = count_up(group, kTickets);
      const auto round = static_cast<int>(ticket / shares);
      if (round >= choice.script.length()) return;
      wait_for(group, round);

      auto own = bit_cast<kmeans::TryCandidates<Team>>(trial);
      own.line = choice.script.line(round);
      own.gains = choice.script.gains_in(round);
      Group share = group.as_part(ticket % shares, shares);
      own(share);

      const bool is_last = count_up(group, kShares) == (round + 1) * shares - 1;
      if (!is_last || round + 1 == choice.script.length()) continue;
      kmeans::ChooseTrials next = choice;
      next.round = round + 1;
      Group alone = group.as_part(0, 1);
      next(alone);
      count_up(group, kRounds);
    }
  }

 private:
  // Returns the count before. What the block has written is visible to any that sees the new count,
  // and the block sees what those before it wrote.
  SMALT_INLINE u32 count_up(const Group& group, Counter counter) const {
    group.barrier();
    u32 before = 0;
    if (group.rank() == 0) {
      __threadfence();
      before = group.atomic_add(counters, counter, 1U);
      __threadfence();
    }
    return group.max(before);
  }

  SMALT_INLINE void wait_for(const Group& group, int round) const {
    constexpr u32 kMostLooks = 1U << 28;  // Minutes, where a round takes microseconds.
    if (group.rank() == 0) {
      const volatile u32* const chosen = counters.data() + kRounds;
      for (u32 looks = 0; *chosen < static_cast<u32>(round); ++looks) {
        if (looks == kMostLooks) __trap();
      }
      __threadfence();
    }
    group.barrier();
  }
};

}  // namespace smalt::cuda
