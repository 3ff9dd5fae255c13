// Pooled seeding on rows that are all on one device.
#pragma once

#include "kmeans/algorithm/pooled.hpp"
#include "kmeans/resident/dataset.hpp"
#include "smalt/backend/tuned_seeding.hpp"

namespace smalt::kmeans {

// Launches the kernels of masses.hpp for a number of rows.
class MassSampler {
 public:
  MassSampler(const Queue& queue, i64 rows);

  Potential weigh(const RowMasses& masses, bool is_first) const;
  // By the masses last weighed. Gives the candidates, and their rows again.
  std::pair<Buffer<Candidate>, Buffer<i64>> draw(const RowMasses& masses,
                                                 std::span<const u64> targets) const;

 private:
  Queue queue_;
  Buffer<u64> span_totals_;
};

// Launches the kernels that compare a Dataset's rows with one pool of candidates after another.
class PoolScorer {
 public:
  explicit PoolScorer(const Dataset<float>& dataset);

  // The most that it and its callers hold on the device, for pools of up to so many candidates.
  static Workspace workspace(Device device, int columns, int candidates);

  const Queue& queue() const { return dataset_.queue(); }
  // The caller fills this before the first pool.
  const Buffer<Square>& closest() const { return closest_; }
  RowMasses masses(int unit) const { return {dataset_.job().data, closest_.view(), unit}; }

  // Begins a pool with these row-major candidates, and reads all the rows to mark them.
  void mark(Buffer<float> candidates, i64 seeds);
  // Marks::words
  std::vector<u32> download_marks() const;

  Buffer<u8> rejections(View<const Candidate> drawn, int unit) const;
  void try_line(const Script& script, int round, int unit) const;
  void measure_pairs(std::span<MarkedPair> pairs) const;

 private:
  Centres<float> candidates() const;

  const Dataset<float>& dataset_;
  MeasuringKernels kernels_;
  std::unique_ptr<Marker> marker_;
  i64 pitch_;
  Buffer<Square> closest_;
  Buffer<u32> marks_;
  Buffer<float> candidates_;
};

// The device picks each round's winner, so the host waits only between pools.
class DevicePooledSeeding final : public PooledSeeding {
 public:
  explicit DevicePooledSeeding(const Dataset<float>& dataset)
      : dataset_(dataset), sampler_(dataset.queue(), dataset.rows()), scorer_(dataset) {}

  Potential weigh(int unit) override;
  std::vector<i64> walk(const PoolPlan& plan) override;

 private:
  const Dataset<float>& dataset_;
  MassSampler sampler_;
  PoolScorer scorer_;
  bool is_first_ = true;
  i64 seed_count_ = 0;
};

}  // namespace smalt::kmeans
