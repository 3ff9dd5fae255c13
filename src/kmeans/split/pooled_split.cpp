#include "kmeans/split/pooled_split.hpp"

#include <numeric>

namespace smalt::kmeans {
namespace {

template <class Value>
View<Value> view_of(std::vector<Value>& values) {
  return {values.data(), std::ssize(values)};
}

// The script of the walk in which each candidate has this gain, whenever it is tried.
std::vector<i32> guess_script(const PoolPlan& plan, const std::vector<u64>& gain_of_candidate,
                              std::vector<u8>& rejections) {
  const int width = plan.trials + 1;
  std::vector<i32> lines(i64{plan.rounds + 1} * width, -1);
  std::vector<u64> gains(lines.size());
  std::vector<u8> waiting(plan.targets.size());
  const Script script{view_of(lines), view_of(gains), width};
  const Queue host = Device("cpu").queue();
  for (int round = 0; round < script.length(); ++round) {
    host.launch(ChooseTrials{script, round, view_of(rejections), view_of(waiting)}, {});
    for (int at = round * width + 1; at < (round + 1) * width && lines[at] >= 0; ++at)
      gains[at] = gain_of_candidate[lines[at]];
  }
  return lines;
}

// A script that keeps no seed, and tries every candidate. Its first line is that of any walk.
std::vector<i32> trying_all(const PoolPlan& plan) {
  const auto count = static_cast<i32>(plan.targets.size());
  const int width = plan.trials + 1;
  std::vector<i32> lines(i64{ceil_div(count, plan.trials) + 1} * width, -1);
  for (i32 candidate = 0; candidate < count; ++candidate)
    lines[candidate / plan.trials * width + 1 + candidate % plan.trials] = candidate;
  return lines;
}

}  // namespace

SplitPooledSeeding::SplitPooledSeeding(Ask ask, std::vector<i64> first_rows, i64 columns, i64 id)
    : ask_(std::move(ask)),
      first_rows_(std::move(first_rows)),
      every_part_(first_rows_.size()),
      columns_(columns),
      id_(id) {
  std::iota(every_part_.begin(), every_part_.end(), 0);
}

Reply<float> SplitPooledSeeding::ask(Question question, PoolRequest request,
                                     const std::vector<i64>& parts) {
  request.seeding_id = id_;
  request.seed_count = std::ssize(seeds_) / columns_;
  request.kept_pool_id = kept_pool_id_;
  request.kept = kept_;
  Reply<float> reply = ask_({.question = question, .pool = request}, parts);
  if (reply.pool.is_stale == 0) return reply;
  request.seeds = seeds_;
  if (question == Question::gains) request.candidates = candidates_;
  reply = ask_({.question = question, .pool = std::move(request)}, parts);
  if (reply.pool.is_stale != 0)
    throw std::runtime_error("a part of a KMeans fit did not take in the seeds that it was sent");
  return reply;
}

Potential SplitPooledSeeding::weigh(int unit) {
  potentials_ = ask(Question::potential, {.unit = unit}, every_part_).pool.potentials;
  return std::accumulate(potentials_.begin(), potentials_.end(), Potential{});
}

void SplitPooledSeeding::draw(const PoolPlan& plan) {
  PoolRequest request{.unit = plan.unit};
  std::vector<i64> parts;
  for (const u64 target : plan.targets) {
    const auto [part, offset] = locate(potentials_, target);
    request.targets.push_back({first_rows_[part], offset});
    parts.push_back(part);
  }
  const Reply<float> reply = ask(Question::candidates, std::move(request), parts);
  drawn_.resize(plan.targets.size());
  candidates_.resize(reply.values.size());
  for (i64 at = 0; at < std::ssize(reply.found); ++at) {
    const i64 slot = reply.found[at].slot;
    drawn_[slot] = reply.pool.drawn[at];
    drawn_[slot].row = reply.found[at].row;
    std::copy_n(&reply.values[at * columns_], columns_, &candidates_[slot * columns_]);
  }
}

std::vector<i64> SplitPooledSeeding::walk(const PoolPlan& plan) {
  draw(plan);
  const int width = plan.trials + 1;
  std::vector<i32> script = trying_all(plan);
  PoolRequest request{.unit = plan.unit,
                      .pool_id = ++pool_id_,
                      .candidates = candidates_,
                      .drawn = drawn_,
                      .script = script,
                      .width = width};
  std::vector<u64> gains(drawn_.size());
  std::vector<u8> rejections;
  for (bool is_settled = false; !is_settled;) {
    Reply<float> reply = ask(Question::gains, request, every_part_);
    if (rejections.empty()) rejections = std::move(reply.pool.rejections);
    for (std::size_t at = 0; at < request.script.size(); ++at) {
      if (at % width != 0 && request.script[at] >= 0) gains[request.script[at]] = reply.words[at];
    }
    // The lines up to the first that has changed were tried after the right seeds.
    const std::vector<i32> last = std::exchange(script, guess_script(plan, gains, rejections));
    const i64 sound = (std::ranges::mismatch(script, last).in1 - script.begin()) / width * width;
    is_settled = sound == std::ssize(script) || script[sound + 1] < 0;
    request = {.unit = plan.unit, .pool_id = pool_id_, .script = script, .width = width};
    for (i64 at = 0; at < sound; at += width) std::fill_n(&request.script[at + 1], plan.trials, -1);
  }

  kept_ = kept_in(script, width);
  kept_pool_id_ = pool_id_;
  std::vector<i64> rows;
  for (const i32 seed : kept_) {
    rows.push_back(drawn_[seed].row);
    const auto values = candidates_.begin() + seed * columns_;
    seeds_.insert(seeds_.end(), values, values + columns_);
  }
  return rows;
}

}  // namespace smalt::kmeans
