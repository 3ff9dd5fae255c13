// The parts of a Request and a Reply that pooled seeding uses.
//
// The seeds' values would make every request long, so they are left out, and so are a pool's after
// its first request. A part that lacks them answers that it is stale, and is asked again in full.
#pragma once

#include <vector>

#include "kernels/kmeans/seeding/walk.hpp"

namespace smalt::kmeans {

struct PoolTarget {
  i64 first_row;  // Of the part that it fell in.
  u64 offset;     // Within that part's mass.
};

struct PoolRequest {
  i64 seeding_id = 0;
  i32 unit = 0;
  // The seeds that came before this pool. The latest are those `kept` from the pool before it.
  i64 seed_count = 0;
  std::vector<float> seeds;
  i64 kept_pool_id = 0;
  std::vector<i32> kept;

  std::vector<PoolTarget> targets;

  i64 pool_id = 0;
  std::vector<float> candidates;
  std::vector<Candidate> drawn;  // If present, the part with the first row finds the rejections.
  std::vector<i32> script;       // Script::lines
  i32 width = 0;

  void visit_fields(auto&& visit) {
    visit(seeding_id, unit, seed_count, seeds, kept_pool_id, kept, targets, pool_id, candidates,
          drawn, script, width);
  }
};

struct PoolReply {
  u8 is_stale = 0;
  // These follow one another, in the order of the parts.
  std::vector<Potential> potentials;
  std::vector<Candidate> drawn;  // Beside Reply::found.
  std::vector<u8> rejections;

  void merge(const PoolReply& other) {
    is_stale |= other.is_stale;
    potentials.insert(potentials.end(), other.potentials.begin(), other.potentials.end());
    drawn.insert(drawn.end(), other.drawn.begin(), other.drawn.end());
    rejections.insert(rejections.end(), other.rejections.begin(), other.rejections.end());
  }

  void visit_fields(auto&& visit) { visit(is_stale, potentials, drawn, rejections); }
};

// The part that a target falls in, and its offset there. One past the total falls in the last part.
inline std::pair<i64, u64> locate(const std::vector<Potential>& potentials, u64 target) {
  i64 part = 0;
  for (; part + 1 < std::ssize(potentials) && target >= potentials[part].total; ++part)
    target -= potentials[part].total;
  return {part, target};
}

}  // namespace smalt::kmeans
