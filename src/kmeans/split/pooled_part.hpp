// One part's side of pooled seeding. The rows go to the device once for each pool, to list the rows
// that each candidate would capture. All else is done on the host, from those lists.
#pragma once

#include "kmeans/resident/pool.hpp"
#include "kmeans/split/pool_messages.hpp"

namespace smalt::kmeans {

class PooledPart {
 public:
  // How the part reaches its rows during one request.
  struct Access {
    std::function<const Dataset<float>&()> load;
    std::function<void()> meanwhile;  // Called while the device works on them.
  };

  // It begins without seeds.
  PooledPart(i64 seeding_id, const Problem& problem, const Access& access);

  i64 seeding_id() const { return seeding_id_; }

  // Takes in the request's seeds, as the calls below need. False if it would need their values.
  bool catch_up(const PoolRequest& request, const Access& access);

  Potential weigh(int unit);
  // The candidates' rows count from the part's first.
  std::vector<Candidate> draw(int unit, std::span<const u64> targets);
  // Of the request's script, or nothing if that would need the candidates' values. Fills
  // `rejections` if that is given.
  std::optional<std::vector<u64>> gains(const PoolRequest& request, const Access& access,
                                        std::vector<u8>* rejections);

 private:
  // A row that is nearer to a candidate than to any seed.
  struct Capture {
    i32 row;
    Square square;
  };
  using Captures = std::vector<std::vector<Capture>>;  // For each candidate.

  RowMasses masses(int unit);
  PoolScorer score(std::span<const float> candidates, const Access& access) const;
  std::optional<Captures> list_captures(const PoolScorer& scorer) const;
  void keep(std::span<const i32> kept, std::span<const float> candidates, const Access& access);
  std::vector<u64> gains_from(const Captures& captures, const PoolRequest& request);
  void require_in_pool(std::span<const i32> candidates) const;

  i64 seeding_id_;
  i64 columns_;
  std::vector<float> weights_;  // Empty if there are none.
  std::vector<Square> closest_;
  i64 seed_count_ = 0;  // That `closest_` knows of.

  i64 pool_id_ = 0;
  std::vector<float> candidates_;
  // Absent if they would take too much memory. Each script then costs a pass over the rows.
  std::optional<Captures> captures_;
};

}  // namespace smalt::kmeans
