// What seeding and Lloyd's iteration need of the rows. Dataset has them all on one device;
// SplitDataset has them in parts, which are streamed through a device or lie on other machines.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "kernels/kmeans/survey.hpp"
#include "smalt/array.hpp"
#include "smalt/backend/tuned_kmeans.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::kmeans {

struct Problem {
  i64 rows = 0;
  int columns = 0;
  int clusters = 0;
  DType dtype = DType::float32;  // As the rows are stored.
  bool weighted = false;
};

// The host's numbers for squared distances and their weighted sums, which outrange double.
using Total = long double;
static_assert(std::numeric_limits<Total>::max_exponent > 4 * Real<double>::kBias);

inline Total to_total(Total value) { return value; }
template <class T>
Total to_total(Wide<T> value) {
  return Total{value.high} + Total{value.low};
}
template <class T>
Total to_total(Scaled<T> value) {
  return std::ldexp(to_total(value.value), value.exponent);
}

// Scaled values stay below 2^kTop, which leaves room for the sum of 2^40 squares.
template <class T>
inline constexpr int kTop = Real<T>::kBias / 2 - 23;

// The power of two that brings `magnitude` just below 2^exponent, as far as T can.
template <class T>
T scale_for(Total magnitude, int exponent) {
  constexpr int kLimit = Real<T>::kBias - 1;
  if (magnitude == 0) return 1;
  const int top = std::ilogb(std::min(magnitude, std::numeric_limits<Total>::max())) + 1;
  return power_of_two<T>(std::clamp(exponent - top, -kLimit, kLimit));
}

// A frame's scale brings most rows within 2^this of its origin.
inline constexpr int kFrameRadiusBits = 5;

// The floor makes a difference that overflows lie out of every filter's range, as they assume.
template <class T>
T frame_scale(T wanted) {
  return std::max(wanted, power_of_two<T>(-Real<T>::kBias / 2));
}

// Whether a Bounded sum over these rows is safe from underflow and overflow. A weight that has
// underflowed may belong to the longest distance that there is.
template <class T>
bool is_reliable(Total mass, const Problem& problem) {
  const Total each = std::ldexp(Total{least_reliable_square<T>(problem.columns)},
                                problem.weighted ? 2 * kTop<T> + 2 : 0);
  return std::isfinite(mass) && std::abs(mass) > each * static_cast<Total>(problem.rows);
}

// What all parts of a fit must share.
template <class T>
struct Units {
  std::vector<T> origin;
  T bulk_scale = 1;  // Brings most rows within 32 of the origin.
  T scale = 1;       // Of Bounded arithmetic, in which no distance between rows overflows.
  T weight_scale = 1;
  u8 is_wide = 0;         // Whether a weighted distance between rows can underflow in it.
  u8 has_weightless = 0;  // If not, every row has a weight.
};

// What a survey measures from, and which rows it counts.
template <class T>
struct SurveyOptions {
  std::vector<T> origin;
  T scale = 1;
  int ceiling = kAllRows;  // Or as in CountRows.

  static constexpr int kAllRows = -1;
};

// The rows that CountRows finds.
struct RowCounts {
  std::vector<i64> counts;    // For each size class.
  std::vector<i64> examples;  // Some of them, evenly spread.
};

// At most a few dozen of the values, evenly spread.
inline constexpr i64 kSampleRows = 31;
inline std::vector<i64> thinned(const std::vector<i64>& values) {
  std::vector<i64> few(std::min(kSampleRows, std::ssize(values)));
  for (std::size_t i = 0; i < few.size(); ++i) few[i] = values[i * values.size() / few.size()];
  return few;
}

// Rows of `data` that RelocateRows can move, farthest first; of equally far ones, the highest
// first. All have a weight.
template <class T>
struct FarRows {
  Data<T> data;
  View<i32> labels;
  std::vector<std::pair<Total, i64>> ranked;  // Squared distance and row.
};

// Giving rows to their nearest centres, and what that costs.
template <class T>
class Labelling {
 public:
  virtual ~Labelling() = default;

  // Takes every row out of its cluster, and zeroes the progress.
  virtual void reset() = 0;
  // Frees what only makes assign() quicker, to leave room for seeding. reset() must follow.
  virtual void release() {}
  // Does nothing unless the progress says `running`.
  virtual void assign(const Centres<T>& centres, const Sums& sums) = 0;

  // See Assigner::touched.
  virtual View<const u8> touched() const { return {}; }
  // These two take centres equal to those that the labels came from.
  virtual Total inertia(const Centres<T>& centres) = 0;
  // Valid until the next call.
  virtual FarRows<T> farthest(const Centres<T>& centres, i64 count) = 0;

  // Puts the labels aside as the best so far; reset() must come before the next assign().
  virtual void keep() = 0;
  // Whether each present cluster lies within a kept one. These two ignore rows without weight.
  virtual bool refines_kept() = 0;
  virtual i64 distinct_kept() = 0;
  virtual void deliver_kept(const ArrayRef& to) = 0;

  const Buffer<i32>& progress() const { return progress_; }

 protected:
  explicit Labelling(const Queue& queue) : progress_(queue, kProgressWords) {}

 private:
  Buffer<i32> progress_;
};

// The state of greedy k-means++ for one start.
class GreedySeeding {
 public:
  virtual ~GreedySeeding() = default;
  // Makes a seed of the best of the last round's rows, then draws and tries a row for each of the
  // next `count` random numbers.
  virtual void round(i64 count) = 0;
  // The mass that is left after the best of the last round's rows, in this seeding's arithmetic.
  virtual Total potential() = 0;
  // Ends the last round. A seed is -1 if no mass was left to draw it by.
  virtual std::vector<i64> seeds() = 0;
};

class PooledSeeding;

template <class T>
class Source {
 public:
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  // Holds the centres and sums.
  const Queue& queue() const { return queue_; }
  const DeviceInfo& device() const { return queue_.device().info(); }
  const Problem& problem() const { return problem_; }
  // Never empty. May throw.
  const std::function<void()>& poll() const { return poll_; }

  virtual Buffer<T> gather(std::span<const i64> indices) = 0;

  // Of each column, and last of the weights.
  virtual std::vector<ColumnStats<T>> survey(const SurveyOptions<T>& survey_options) = 0;
  virtual RowCounts row_counts(int ceiling) = 0;

  // Everything below needs units.
  virtual void use(const Units<T>& units) = 0;
  // A row for each number, in proportion to the weights of those not `held`; -1 if none has any.
  virtual std::vector<i64> draw(std::span<const double> uniforms, std::span<const i64> held) = 0;
  virtual std::unique_ptr<GreedySeeding> greedy_seeding(std::vector<double> uniforms, i64 trials,
                                                        bool unbounded) = 0;
  // Only for float.
  virtual std::unique_ptr<PooledSeeding> pooled_seeding() = 0;
  virtual std::unique_ptr<Labelling<T>> labelling() = 0;

 protected:
  Source(Queue queue, const Problem& problem, const std::function<void()>& poll)
      : queue_(std::move(queue)), problem_(problem), poll_([poll] {
          check_interrupt();
          if (poll) poll();
        }) {}

 private:
  Queue queue_;
  Problem problem_;
  std::function<void()> poll_;
};

// Calls work(arithmetic).
template <class T>
auto with_arithmetic(bool unbounded, const auto& work) {
  return unbounded ? work(Unbounded<T>{}) : work(Bounded<T>{});
}

}  // namespace smalt::kmeans
