// Drawing a Dataset's rows in proportion to their masses.
#pragma once

#include "kernels/kmeans/seeding.hpp"
#include "kmeans/dataset.hpp"

namespace smalt::kmeans {

// Row-major points, as Points::values.
template <class T>
Buffer<T> pack_points(const Dataset<T>& dataset, std::span<const T> points) {
  const Points<T> layout{
      {}, static_cast<int>(points.size() / dataset.columns()), dataset.columns()};
  std::vector<T> packed(i64{round_up(layout.count, kQuad)} * layout.columns);
  for (i64 at = 0; at < std::ssize(points); ++at) {
    packed[layout.offset(at / layout.columns, at % layout.columns)] =
        points[at] * dataset.job().data.scale;
  }
  return {dataset.queue(), packed};
}

// Launches the kernels of seeding.hpp on one urn.
template <class T>
class Sampler {
 public:
  Sampler(const Dataset<T>& dataset, i64 trials);

  // Gives the first trial the masses of the weights alone.
  void weigh(std::span<const i64> held);
  void try_seeds(const Points<T>& points, bool is_first);
  // By the first trial's masses.
  std::vector<i64> draw(std::span<const double> uniforms) const;
  // The same for the best trial, without waiting. See DrawSeeds.
  void draw(View<const i64> tried, View<i64> kept, View<const Wide<T>> uniforms, View<i64> drawn,
            const Points<T>& points) const;

  // Each trial's whole mass.
  std::vector<double> totals() const;
  // Once this has been asked for, masses include it.
  const Buffer<T>& closest();

 private:
  Urn<T> urn() const;

  const Dataset<T>& dataset_;
  Substitute try_seeds_;
  Substitute draw_seeds_;
  Buffer<Wide<T>> masses_;
  Buffer<T> closest_;
  Buffer<u8> held_;
};

// The device picks each round's winner, so the host need not wait for it.
template <class T>
class DeviceContest final : public Contest {
 public:
  DeviceContest(const Dataset<T>& dataset, std::span<const double> uniforms, i64 trials);

  void round(i64 count) override;
  std::vector<i64> seeds() override;

 private:
  View<i64> last_seed() const { return seeds_.view().slice(std::max<i64>(rounds_ - 1, 0), 1); }

  int columns_;
  Sampler<T> sampler_;
  Buffer<Wide<T>> uniforms_;
  Buffer<i64> candidates_;  // Of even rounds, then of odd ones.
  Buffer<i64> seeds_;
  Buffer<T> coordinates_;
  View<i64> tried_;
  i64 rounds_ = 0;
  i64 used_ = 0;
};

}  // namespace smalt::kmeans
