#include "kmeans/algorithm/pooled.hpp"

#include <bit>
#include <random>

namespace smalt::kmeans {
namespace {

// The potential is kept between these powers of two, in units. Rounding each of 2^31 masses down to
// whole units then loses less of it than float32's own rounding does.
constexpr int kLeastPotentialBits = 56;
constexpr int kMostPotentialBits = 62;
// No potential has too many of these: 2^31 rows, of the greatest weight, at the greatest distance.
constexpr int kCoarsestUnit =
    31 + Real<float>::kBias + 1 + Square::kFarExponent - kMostPotentialBits;

// Lowers `unit` to suit the potential, which only falls, and returns that.
u64 weigh_finely(PooledSeeding& seeding, u64 rows, int& unit) {
  while (true) {
    const auto [total, top] = seeding.weigh(unit);
    if (top == RowMass::kNoTop || total >> kLeastPotentialBits != 0) return total;
    const i64 bits = std::min(unit + static_cast<i64>(std::bit_width(total + rows)),
                              top + static_cast<i64>(std::bit_width(rows)));
    unit = static_cast<int>(bits) - kMostPotentialBits;
  }
}

// A pool is for a quarter as many rounds as there are seeds. The masses then change little while it
// lasts, so few candidates are rejected, and a row is marked for a few at most. It may depend on
// nothing about the candidates that it holds, or the draws would be biased.
i64 pool_size(i64 seeds, i64 missing, int trials) {
  if (seeds == 0) return 1;
  return std::min<i64>(trials * std::min(seeds + 4, 5 * missing) / 4, kMostCandidates);
}

}  // namespace

int largest_pool(i64 clusters, i64 trials) {
  return static_cast<int>(pool_size(clusters, clusters, static_cast<int>(trials)));
}

std::vector<i32> kept_in(std::span<const i32> script, int width) {
  std::vector<i32> kept;
  for (std::size_t at = width; at < script.size() && script[at] >= 0; at += width)
    kept.push_back(script[at]);
  return kept;
}

std::vector<i64> pooled_seeds(PooledSeeding& seeding, i64 rows, i64 clusters, int trials,
                              std::span<const double> entropy, const std::function<void()>& poll) {
  std::vector<u32> words;
  for (const double number : entropy.first(std::min<std::size_t>(entropy.size(), 8)))
    words.push_back(static_cast<u32>(number * 0x1p32));
  std::seed_seq sequence(words.begin(), words.end());
  std::mt19937_64 generator(sequence);

  std::vector<i64> seeds;
  for (int unit = kCoarsestUnit; std::ssize(seeds) < clusters; poll()) {
    const u64 potential = weigh_finely(seeding, rows, unit);
    if (potential == 0) break;
    const i64 missing = clusters - std::ssize(seeds);
    PoolPlan plan{std::vector<u64>(pool_size(std::ssize(seeds), missing, trials)), unit,
                  seeds.empty() ? 1 : trials};
    plan.rounds = static_cast<int>(std::min(std::ssize(plan.targets) / plan.trials, missing));
    for (u64& target : plan.targets) {
      do target = generator() >> std::countl_zero(potential);
      while (target >= potential);
    }
    const std::vector<i64> added = seeding.walk(plan);
    seeds.insert(seeds.end(), added.begin(), added.end());
  }
  seeds.resize(clusters, -1);
  return seeds;
}

}  // namespace smalt::kmeans
