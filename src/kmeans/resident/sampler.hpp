// Drawing a Dataset's rows in proportion to their masses.
#pragma once

#include "kernels/kmeans/seeding/unbounded.hpp"
#include "kernels/kmeans/seeding/wide.hpp"
#include "kmeans/resident/dataset.hpp"
#include "smalt/backend/tuned_seeding.hpp"

namespace smalt::kmeans {

// Row-major points, as Points::values.
template <class T>
Buffer<T> pack_points(const Dataset<T>& dataset, std::span<const T> points, T scale) {
  const Points<T> layout{
      {}, static_cast<int>(points.size() / dataset.columns()), dataset.columns()};
  std::vector<T> packed(i64{round_up(layout.count, kQuad)} * layout.columns);
  for (i64 at = 0; at < std::ssize(points); ++at) {
    packed[layout.offset(at / layout.columns, at % layout.columns)] = points[at] * scale;
  }
  return {dataset.queue(), packed};
}

// How many distances a Sampler may store for each row. They spare its draws measuring them again,
// which matters if the rows are wide or few.
inline i64 stored_distances(const Matrix& rows, i64 trials) {
  using Measure = MeasureTrials<float>;
  const bool repays = rows.columns >= Measure::kFewestColumns || rows.rows <= kMostShortRows;
  return repays && trials < Measure::kMostPoints ? trials + 1 : 0;
}

// Launches the kernels of rounds.hpp on one RowDistribution.
template <class T, class Arithmetic>
class Sampler {
 public:
  using Square = typename Arithmetic::Square;

  Sampler(const Dataset<T>& dataset, i64 trials);

  // Adds the kernels of try_seeds().
  void list(std::vector<const Kernel*>& kernels) const {
    kernels.push_back(measure_trials_.kernel ? measure_trials_.kernel : try_seeds_.kernel);
    if (measure_trials_.kernel) kernels.push_back(&kernel_of<TryMeasured<T>>());
  }

  // Gives the first trial the masses of the weights alone.
  void weigh(std::span<const i64> held);
  // Makes try_seeds() keep its distances for the next draws, as it always does for wide rows.
  void store_distances() { stores_distances_ = true; }
  // For `marks`, see TrySeeds.
  void try_seeds(const Points<T>& points, bool is_first, View<const u8> marks = {});
  // By the first trial's masses.
  std::vector<i64> draw(std::span<const double> uniforms) const;
  // The same for the best trial, without waiting. See DrawSeeds.
  void draw(View<const i64> tried, View<i64> kept, View<const Wide<T>> uniforms, View<i64> drawn,
            const Points<T>& points) const;

  // The whole mass of each of the first trials.
  std::vector<Total> totals(i64 trials) const;
  // Once this has been asked for, masses include it.
  const Buffer<Square>& closest();

 private:
  static constexpr bool kIsBounded = is_same<Arithmetic, Bounded<T>>;

  RowDistribution<T, Arithmetic> distribution() const;

  const Dataset<T>& dataset_;
  Substitute try_seeds_;
  Substitute draw_seeds_;
  Substitute measure_trials_;
  bool stores_distances_ = false;
  Buffer<Square> measured_;  // The last round's distances, if they are stored.
  Buffer<typename Arithmetic::Mass> masses_;
  Buffer<Square> closest_;
  Buffer<u8> held_;
};

// The device picks each round's winner, so the host need not wait for it.
template <class T, class Arithmetic>
class DeviceGreedySeeding final : public GreedySeeding {
 public:
  DeviceGreedySeeding(const Dataset<T>& dataset, std::span<const double> uniforms, i64 trials);

  void round(i64 count) override;
  Total potential() override { return std::ranges::min(sampler_.totals(tried_.size())); }
  std::vector<i64> seeds() override;

 private:
  View<i64> last_seed() const { return seeds_.view().slice(std::max<i64>(rounds_ - 1, 0), 1); }
  // The rows that this round has to measure, or nothing for all.
  View<const u8> mark(const Points<T>& points);

  const Dataset<T>& dataset_;
  int columns_;
  Sampler<T, Arithmetic> sampler_;
  Buffer<Wide<T>> uniforms_;
  Buffer<i64> candidates_;  // Of even rounds, then of odd ones.
  Buffer<i64> seeds_;
  Buffer<T> coordinates_;
  View<i64> tried_;
  i64 rounds_ = 0;
  i64 used_ = 0;
  std::unique_ptr<TrialMarker<T>> marker_;
  Buffer<u8> marks_;
  int wasted_rounds_ = 0;  // In which the marker has ruled out few rows.
};

}  // namespace smalt::kmeans
