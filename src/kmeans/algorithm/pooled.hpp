// Greedy k-means++ that draws the trials of many rounds at once, as a pool of candidates, and so
// reads all the rows only once for each pool. See docs/internals/seeding.md.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/kmeans/seeding/walk.hpp"

namespace smalt::kmeans {

// With fewer, a pool would serve hardly more than one round.
inline constexpr i64 kFewestPooledClusters = 32;

// No pool has more candidates.
int largest_pool(i64 clusters, i64 trials);

// What one pool is to do.
struct PoolPlan {
  std::vector<u64> targets;  // One for each candidate. See DrawCandidates.
  int unit = 0;              // Of the masses.
  int trials = 0;            // In each round.
  int rounds = 0;            // At most.
};

// The rows' side of pooled seeding, for one start. It begins without seeds.
class PooledSeeding {
 public:
  virtual ~PooledSeeding() = default;
  // Of all the rows, given the seeds so far. The total must be below 2^63 units.
  virtual Potential weigh(int unit) = 0;
  // Draws by the masses last weighed, walks through that pool, and returns the seeds that it adds.
  virtual std::vector<i64> walk(const PoolPlan& plan) = 0;
};

// The candidates that became seeds, in order.
std::vector<i32> kept_in(std::span<const i32> script, int width);

// Chooses `clusters` of the `rows`. A seed is -1 if no mass was left to draw it by. Rejection needs
// no fixed count of random numbers, so `entropy` only starts a generator.
std::vector<i64> pooled_seeds(PooledSeeding& seeding, i64 rows, i64 clusters, int trials,
                              std::span<const double> entropy, const std::function<void()>& poll);

}  // namespace smalt::kmeans
