// What seeding and Lloyd's iteration need of the rows. Dataset has them all on one device;
// SplitDataset has them in parts, which are streamed through a device or lie on other machines.
#pragma once

#include <cmath>
#include <vector>

#include "kernels/kmeans/survey.hpp"
#include "kmeans/tuned.hpp"
#include "smalt/array.hpp"

namespace smalt::kmeans {

struct Problem {
  i64 rows = 0;
  int columns = 0;
  int clusters = 0;
  DType dtype = DType::float32;  // As the rows are stored.
  bool weighted = false;
};

// The values of Data and Frame that all parts of a fit must share.
template <class T>
struct Units {
  std::vector<T> origin;
  T frame_scale = 1;
  T scale = 1;
  T weight_scale = 1;

  // From the units of distance() to the caller's.
  double unscaled(double square) const { return std::ldexp(square, -2 * std::ilogb(scale)); }
  double unscaled_inertia(double inertia) const {
    return std::ldexp(inertia, -2 * std::ilogb(scale) - std::ilogb(weight_scale));
  }
};

// Rows of `data` that Lend can move, farthest first; of equally far ones, the highest first.
template <class T>
struct FarRows {
  Data<T> data;
  View<i32> labels;
  std::vector<std::pair<T, i64>> ranked;  // Squared distance and row.
};

// Giving rows to their nearest centres, and what that costs.
template <class T>
class Labelling {
 public:
  virtual ~Labelling() = default;

  // Takes every row out of its cluster, and zeroes the progress.
  virtual void reset() = 0;
  // Does nothing unless the progress says `running`.
  virtual void assign(const Centres<T>& centres, const Sums& sums) = 0;

  // These two take centres equal to those that the labels came from.
  // In the units of distance() and of scaled weights, where it cannot overflow.
  virtual double scaled_inertia(const Centres<T>& centres) = 0;
  // Valid until the next call.
  virtual FarRows<T> farthest(const Centres<T>& centres, i64 count) = 0;

  // Puts the labels aside as the best so far; reset() must come before the next assign().
  virtual void keep() = 0;
  // Whether each present cluster lies within a kept one.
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
class Contest {
 public:
  virtual ~Contest() = default;
  // Makes a seed of the best of the last round's rows, then draws and tries a row for each of the
  // next `count` random numbers.
  virtual void round(i64 count) = 0;
  // Ends the last round.
  virtual std::vector<i64> seeds() = 0;
};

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

  // Everything below needs units.
  virtual void use(const Units<T>& units) = 0;
  // Of each column, and last of the weights.
  virtual std::vector<ColumnFacts<T>> survey() = 0;
  // A row for each number, in proportion to the weights of those not `held`; -1 if none has any.
  virtual std::vector<i64> draw(std::span<const double> uniforms, std::span<const i64> held) = 0;
  virtual std::unique_ptr<Contest> contest(std::vector<double> uniforms, i64 trials) = 0;
  virtual std::unique_ptr<Labelling<T>> labelling() = 0;

 protected:
  Source(Queue queue, const Problem& problem, const std::function<void()>& poll)
      : queue_(std::move(queue)), problem_(problem), poll_(poll ? poll : [] {}) {}

 private:
  Queue queue_;
  Problem problem_;
  std::function<void()> poll_;
};

template <class T>
double to_double(Wide<T> value) {
  return double{value.high} + double{value.low};
}

}  // namespace smalt::kmeans
