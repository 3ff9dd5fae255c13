#include "kmeans/resident/pool.hpp"

#include <utility>

namespace smalt::kmeans {
namespace {

class PortableMarker final : public Marker {
 public:
  explicit PortableMarker(const Job<float>& job) : job_(job) {}

  void mark(const Marking& marking, i64 /*seeds*/) override {
    const Centres<float>& candidates = marking.candidates;
    const Buffer<float> packed(job_.queue,
                               i64{round_up(candidates.count, kQuad)} * candidates.columns);
    const Points<float> points{packed.view(), candidates.count, candidates.columns};
    job_.queue.launch(PackPoints{candidates, job_.frame.scale, points},
                      shape_for_items(job_.device(), packed.size()));
    job_.queue.fill(marking.marks.words.data(), 0, marking.marks.words.size() * i64{sizeof(u32)});
    slicer_.run(job_.queue, job_.poll, marking.closest.size(), [&](i64 first, i64 count) {
      MarkRows kernel{marking.slice(first, count), points};
      kernel.marking.data.scale = job_.frame.scale;
      LaunchShape shape =
          shape_for_tasks(job_.device(), ceil_div(count, 64), count * packed.size());
      shape.scratch_bytes =
          std::min(StagedTile<float>::kScratchBytes, job_.device().scratchpad_bytes);
      job_.queue.launch(kernel, shape);
    });
  }

 private:
  const Job<float>& job_;
  Slicer slicer_ = pool_slicer(job_, i64{1} << 30);
};

}  // namespace

MassSampler::MassSampler(const Queue& queue, i64 rows)
    : queue_(queue), span_totals_(queue, ceil_div(rows, RowMasses::kSpanLength)) {}

Potential MassSampler::weigh(const RowMasses& masses, bool is_first) const {
  const auto sums = Buffer<u64>::zeros(queue_, 2);
  queue_.launch(
      WeighRows{masses, is_first, span_totals_.view(), sums.view().slice(0, 1),
                sums.view().slice(1, 1)},
      shape_for_tasks(queue_.device().info(), span_totals_.size(), 8 * masses.closest.size()));
  const std::vector<u64> found = sums.to_host();
  return {found[0], static_cast<i64>(found[1]) + RowMass::kNoTop};
}

std::pair<Buffer<Candidate>, Buffer<i64>> MassSampler::draw(const RowMasses& masses,
                                                            std::span<const u64> targets) const {
  const Buffer<u64> on_device(queue_, targets);
  const i64 count = on_device.size();
  std::pair drawn{Buffer<Candidate>(queue_, count), Buffer<i64>(queue_, count)};
  queue_.launch(DrawCandidates{masses, span_totals_.view(), on_device.view(), drawn.first.view(),
                               drawn.second.view()},
                shape_for_tasks(queue_.device().info(), count,
                                count * (span_totals_.size() + 4 * RowMasses::kSpanLength)));
  return drawn;
}

PoolScorer::PoolScorer(const Dataset<float>& dataset)
    : dataset_(dataset),
      pitch_(ceil_div(dataset.rows(), Marks::kRowsPerWord)),
      closest_(dataset.queue(), dataset.rows()) {
  if (const auto* tuned = dataset.queue().device().tuned<TunedSeeding>()) {
    kernels_ = tuned->measuring_kernels(dataset.columns());
    marker_ = tuned->marker(dataset.job());
  }
  if (!marker_) marker_ = std::make_unique<PortableMarker>(dataset.job());
}

Workspace PoolScorer::workspace(Device device, int columns, int candidates) {
  const i64 values = i64{round_up(candidates, kQuad)} * columns * i64{sizeof(float)};
  Workspace marker{values, 0};  // The portable one's packed copy.
  if (const auto* tuned = device.tuned<TunedSeeding>()) {
    const Workspace own = tuned->workspace(device.info(), columns, candidates);
    marker = {std::max(marker.fixed, own.fixed), own.per_row};
  }
  // A candidate has its draw, its rejections, and its places in the script.
  constexpr i64 kPerCandidate = sizeof(Candidate) + 8 * sizeof(u64);
  // The next pool's values arrive before the last one's go.
  const i64 fixed = 2 * values + candidates * (kPerCandidate + candidates);
  // A row has its marks, its closest distance, and a split fit's pairs for every fourth row.
  const i64 per_row = ceil_div(std::min(2 * candidates, kMostCandidates), 8) +
                      i64{sizeof(Square) + sizeof(MarkedPair) / 4};
  return {marker.fixed + fixed + Marks::kRowsPerWord * per_row, marker.per_row + per_row};
}

Centres<float> PoolScorer::candidates() const {
  return {candidates_.view(), static_cast<int>(candidates_.size() / dataset_.columns()),
          dataset_.columns()};
}

void PoolScorer::mark(Buffer<float> values, i64 seeds) {
  candidates_ = std::move(values);
  const i64 words = candidates().count * pitch_;
  if (marks_.size() < words) {
    marks_ = {};  // Frees it first. Growing by doubling keeps the allocator's cache small.
    marks_ = Buffer<u32>(dataset_.queue(), std::min(2 * words, kMostCandidates * pitch_));
  }
  marker_->mark(
      {dataset_.job().data, candidates(), closest_.view(), {marks_.view().slice(0, words), pitch_}},
      seeds);
}

std::vector<u32> PoolScorer::download_marks() const {
  std::vector<u32> words(candidates().count * pitch_);
  queue().download(words.data(), marks_.data(), std::ssize(words) * i64{sizeof(u32)});
  return words;
}

Buffer<u8> PoolScorer::rejections(View<const Candidate> drawn, int unit) const {
  const i64 count = drawn.size();
  Buffer<u8> rejections(dataset_.queue(), count * count);
  dataset_.queue().launch(*kernels_.find_rejections,
                          FindRejections<>{candidates_.matrix(count, dataset_.columns()),
                                           candidates(), drawn, unit, rejections.view()},
                          shape_for_items(dataset_.device(), rejections.size() * kernels_.team_size,
                                          dataset_.columns()));
  return rejections;
}

void PoolScorer::try_line(const Script& script, int round, int unit) const {
  using Try = TryCandidates<>;
  const DeviceInfo& device = dataset_.device();
  // One wave of groups, where that many tasks are not too long.
  LaunchShape shape = shape_for_items(device, dataset_.rows() * kernels_.team_size, 4);
  const i64 wave = std::min(shape.groups, i64{device.compute_units} * Try::kGroupsPerUnit);
  int bits = 0;
  while (bits < Try::kMostTaskBits && wave << bits < pitch_ &&
         Try::scratch_bytes(script.width, bits + 1) <= device.scratchpad_bytes) {
    ++bits;
  }
  const i64 waves = ceil_div(pitch_, wave << bits);
  const auto words = static_cast<int>(ceil_div(pitch_, waves * wave));
  shape.groups = std::min(wave, ceil_div(pitch_, words));
  shape.scratch_bytes = Try::scratch_bytes(script.width, bits);
  dataset_.queue().launch(*kernels_.try_candidates,
                          Try{masses(unit),
                              candidates(),
                              {marks_.view(), pitch_},
                              script.line(round),
                              script.gains_in(round),
                              words,
                              bits},
                          shape);
}

void PoolScorer::measure_pairs(std::span<MarkedPair> pairs) const {
  const Queue& queue = dataset_.queue();
  const Buffer<MarkedPair> on_device(queue, pairs);
  queue.launch(
      *kernels_.measure_pairs,
      MeasurePairs<>{dataset_.job().data.rows, candidates(), on_device.view()},
      shape_for_tasks(dataset_.device(), ceil_div(on_device.size(), MeasurePairs<>::kPairsPerTask),
                      on_device.size() * dataset_.columns()));
  queue.download(pairs.data(), on_device.data(), on_device.bytes());
}

Potential DevicePooledSeeding::weigh(int unit) {
  return sampler_.weigh(scorer_.masses(unit), std::exchange(is_first_, false));
}

std::vector<i64> DevicePooledSeeding::walk(const PoolPlan& plan) {
  const Queue& queue = dataset_.queue();
  const auto [drawn, rows] = sampler_.draw(scorer_.masses(plan.unit), plan.targets);
  Buffer<float> values(queue, rows.size() * dataset_.columns());
  queue.launch(GatherRows<float>{dataset_.job().data.rows, rows.view(), values.view()},
               shape_for_items(dataset_.device(), values.size()));
  scorer_.mark(std::move(values), seed_count_);
  const Buffer<u8> rejections = scorer_.rejections(drawn.view(), plan.unit);

  const int width = plan.trials + 1;
  const Buffer<i32> lines(queue, i64{plan.rounds + 1} * width);
  queue.fill(lines.data(), 0xff, lines.bytes());
  const auto gains = Buffer<u64>::zeros(queue, lines.size());
  const Buffer<u8> waiting(queue, drawn.size());
  const Script script{lines.view(), gains.view(), width};
  for (int round = 0; round < script.length(); ++round) {
    queue.launch(ChooseTrials{script, round, rejections.view(), waiting.view()}, {});
    scorer_.try_line(script, round, plan.unit);
    dataset_.poll()();
  }

  const std::vector<i64> drawn_rows = rows.to_host();
  std::vector<i64> seeds;
  for (const i32 candidate : kept_in(lines.to_host(), width))
    seeds.push_back(drawn_rows[candidate]);
  seed_count_ += std::ssize(seeds);
  return seeds;
}

}  // namespace smalt::kmeans
