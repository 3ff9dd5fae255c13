#include "kmeans/split/pooled_part.hpp"

#include <numeric>

#include "kmeans/split/wire.hpp"

namespace smalt::kmeans {
namespace {

std::vector<u64> run_script(const PoolScorer& scorer, std::span<const i32> lines, int width,
                            int unit) {
  const Buffer<i32> on_device(scorer.queue(), lines);
  const auto gains = Buffer<u64>::zeros(scorer.queue(), on_device.size());
  const Script script{on_device.view(), gains.view(), width};
  for (int round = 0; round < script.length(); ++round) scorer.try_line(script, round, unit);
  return gains.to_host();
}

}  // namespace

PooledPart::PooledPart(i64 seeding_id, const Problem& problem, const Access& access)
    : seeding_id_(seeding_id), columns_(problem.columns), closest_(problem.rows, Square::far()) {
  if (!problem.weighted) return;
  const Dataset<float>& dataset = access.load();
  std::vector<i64> every(problem.rows);
  std::iota(every.begin(), every.end(), 0);
  weights_ = read_rows<float>(dataset.queue(),
                              ArrayRef{dataset.job().data.weights, dataset.queue()}, every);
  for (i64 row = 0; row < problem.rows; ++row) {
    if (weights_[row] <= 0) closest_[row] = {};
  }
}

bool PooledPart::catch_up(const PoolRequest& request, const Access& access) {
  if (seed_count_ == request.seed_count) return true;
  if (pool_id_ == request.kept_pool_id &&
      seed_count_ + std::ssize(request.kept) == request.seed_count) {
    require_in_pool(request.kept);
    keep(request.kept, candidates_, access);
  } else {
    if (request.seeds.empty()) return false;
    require_of_message(seed_count_ < request.seed_count, "has fewer seeds than the one before it");
    captures_.reset();
    pool_id_ = 0;
    while (seed_count_ < request.seed_count) {
      // Doubling keeps the marks few.
      std::vector<i32> all(
          std::min({seed_count_ + 1, request.seed_count - seed_count_, i64{kMostCandidates}}));
      std::iota(all.begin(), all.end(), 0);
      keep(all, std::span(request.seeds).subspan(seed_count_ * columns_, all.size() * columns_),
           access);
    }
  }
  captures_.reset();
  pool_id_ = 0;
  return true;
}

void PooledPart::keep(std::span<const i32> kept, std::span<const float> candidates,
                      const Access& access) {
  if (captures_) {
    for (const i32 seed : kept) {
      for (const auto [row, square] : (*captures_)[seed])
        closest_[row] = std::min(closest_[row], square);
    }
  } else {
    std::vector<i32> lines;
    for (const i32 seed : kept) lines.insert(lines.end(), {seed, -1});
    const PoolScorer scorer = score(candidates, access);
    run_script(scorer, lines, 2, 0);
    scorer.queue().download(closest_.data(), scorer.closest().data(), scorer.closest().bytes());
  }
  seed_count_ += std::ssize(kept);
}

RowMasses PooledPart::masses(int unit) {
  const Matrix weights = Matrix::row_major(weights_.data(), std::ssize(weights_), 1);
  return {{{}, weights, 1, 1}, {closest_.data(), std::ssize(closest_)}, unit};
}

// Masses are integers, so the CPU's are those of any device.
Potential PooledPart::weigh(int unit) {
  return MassSampler(Device("cpu").queue(), std::ssize(closest_)).weigh(masses(unit), false);
}

std::vector<Candidate> PooledPart::draw(int unit, std::span<const u64> targets) {
  if (targets.empty()) return {};
  const MassSampler sampler(Device("cpu").queue(), std::ssize(closest_));
  require_of_message(std::ranges::max(targets) < sampler.weigh(masses(unit), false).total,
                     "draws beyond the rows' mass");
  return sampler.draw(masses(unit), targets).first.to_host();
}

std::optional<std::vector<u64>> PooledPart::gains(const PoolRequest& request, const Access& access,
                                                  std::vector<u8>* rejections) {
  std::optional<PoolScorer> scorer;
  if (pool_id_ != request.pool_id || rejections != nullptr) {
    if (request.candidates.empty()) return std::nullopt;
    pool_id_ = 0;
    captures_.reset();
    candidates_ = request.candidates;
    scorer.emplace(score(candidates_, access));
    if (rejections != nullptr) {
      const Buffer<Candidate> drawn(scorer->queue(), request.drawn);
      *rejections = scorer->rejections(drawn.view(), request.unit).to_host();
    }
    captures_ = list_captures(*scorer);
    pool_id_ = request.pool_id;
  }
  require_in_pool(request.script);
  if (captures_) return gains_from(*captures_, request);
  if (!scorer) scorer.emplace(score(candidates_, access));
  return run_script(*scorer, request.script, request.width, request.unit);
}

PoolScorer PooledPart::score(std::span<const float> candidates, const Access& access) const {
  PoolScorer scorer(access.load());
  scorer.queue().upload(scorer.closest().data(), closest_.data(), scorer.closest().bytes());
  scorer.mark({scorer.queue(), candidates}, seed_count_);
  access.meanwhile();
  return scorer;
}

std::optional<PooledPart::Captures> PooledPart::list_captures(const PoolScorer& scorer) const {
  // A row is usually captured by a quarter as many candidates as a round has trials.
  constexpr i64 kMostCapturesPerRow = 5;
  const i64 rows = std::ssize(closest_);
  const std::size_t batch = std::max(rows / 4, MeasurePairs<>::kPairsPerTask);
  Captures captures(candidates_.size() / columns_);
  i64 room = kMostCapturesPerRow * rows;
  std::vector<MarkedPair> pairs;
  const auto flush = [&] {
    if (pairs.empty()) return;
    scorer.measure_pairs(pairs);
    for (const auto [row, candidate, square] : pairs) {
      if (!(square < closest_[row])) continue;
      captures[candidate].push_back({row, square});
      --room;
    }
    pairs.clear();
  };
  const std::vector<u32> words = scorer.download_marks();
  const i64 pitch = std::ssize(words) / std::ssize(captures);
  for (i32 candidate = 0; candidate < std::ssize(captures); ++candidate) {
    for (i64 word = 0; word < pitch; ++word) {
      for (u32 bits = words[candidate * pitch + word]; bits != 0; bits &= bits - 1) {
        pairs.push_back(
            {static_cast<i32>(word * Marks::kRowsPerWord + lowest_bit(bits)), candidate, {}});
        if (pairs.size() == batch) flush();
      }
      if (room < 0) return std::nullopt;
    }
  }
  flush();
  for (std::vector<Capture>& list : captures) list.shrink_to_fit();
  return captures;
}

// What TryCandidates would find, on a copy of `closest_`, since the script may be a guess.
std::vector<u64> PooledPart::gains_from(const Captures& captures, const PoolRequest& request) {
  std::vector<Square> closest = closest_;
  const Data<float> data = masses(request.unit).data;
  std::vector<u64> gains(request.script.size());
  for (std::size_t at = 0; at < gains.size(); ++at) {
    if (request.script[at] < 0) continue;
    const bool is_seed = at % request.width == 0;
    for (const auto [row, square] : captures[request.script[at]]) {
      if (!(square < closest[row])) continue;
      if (is_seed) {
        closest[row] = square;
      } else {
        gains[at] += gain_of(data.weight(row), closest[row], square, request.unit);
      }
    }
  }
  return gains;
}

void PooledPart::require_in_pool(std::span<const i32> candidates) const {
  const i64 count = std::ssize(candidates_) / columns_;
  require_of_message(std::ranges::all_of(candidates, [&](i32 one) { return one < count; }),
                     "names a candidate that does not exist");
}

}  // namespace smalt::kmeans
