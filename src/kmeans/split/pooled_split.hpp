// Pooled seeding on rows that are in parts.
#pragma once

#include "kmeans/algorithm/pooled.hpp"
#include "kmeans/split/messages.hpp"

namespace smalt::kmeans {

// A request to the parts can be slow to come back, so one covers many rounds. The walk is guessed
// from the gains that are known, the parts find the true gains along that guess, and the two steps
// repeat until the guess holds. Each time, the first round that was guessed wrongly is put right.
class SplitPooledSeeding final : public PooledSeeding {
 public:
  using Ask = std::function<Reply<float>(Request<float> request, std::vector<i64> parts)>;

  // `id` is one that the parts have not seen.
  SplitPooledSeeding(Ask ask, std::vector<i64> first_rows, i64 columns, i64 id);

  Potential weigh(int unit) override;
  std::vector<i64> walk(const PoolPlan& plan) override;

 private:
  // Adds the seeds to the request, and asks again with all the values if a part is stale.
  Reply<float> ask(Question question, PoolRequest request, const std::vector<i64>& parts);
  // Sets `drawn_` and `candidates_`.
  void draw(const PoolPlan& plan);

  Ask ask_;
  std::vector<i64> first_rows_;
  std::vector<i64> every_part_;
  i64 columns_;
  i64 id_;
  std::vector<Potential> potentials_;  // Of each part.
  std::vector<float> seeds_;

  i64 pool_id_ = 0;
  std::vector<Candidate> drawn_;
  std::vector<float> candidates_;
  std::vector<i32> kept_;  // From the pool of `kept_pool_id_`.
  i64 kept_pool_id_ = 0;
};

}  // namespace smalt::kmeans
