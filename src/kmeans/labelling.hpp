// The labels of a Dataset's rows.
#pragma once

#include "kmeans/dataset.hpp"

namespace smalt::kmeans {

template <class T>
class DeviceLabelling final : public Labelling<T> {
 public:
  explicit DeviceLabelling(const Dataset<T>& dataset);

  void reset() override;
  void assign(const Centres<T>& centres, const Sums& sums) override;
  double scaled_inertia(const Centres<T>& centres) override;
  FarRows<T> farthest(const Centres<T>& centres, i64 count) override;
  void keep() override { kept_ = std::move(labels_); }
  // These two read only as many labels as it takes to know.
  bool refines_kept() override;
  i64 distinct_kept() override;
  void deliver_kept(const ArrayRef& to) override;

  const Buffer<i32>& labels() const { return labels_; }

 private:
  Pass<T> pass(const Centres<T>& centres, const Sums& sums = {}) const;
  // One for each of the dataset's spans. `distances` may be empty.
  std::vector<SpanCost<T>> costs(const Centres<T>& centres, View<T> distances) const;

  const Dataset<T>& dataset_;
  std::unique_ptr<Assigner<T>> assigner_;
  Buffer<i32> labels_;
  Buffer<i32> kept_;
};

// Finds out, row by row, whether each of our clusters lies within one of theirs.
class Partners {
 public:
  struct Pair {
    i32 ours;
    i32 theirs;
  };

  explicit Partners(int clusters) : partners_(clusters, -1) {}

  void add(Pair pair) {
    i32& partner = partners_[pair.ours];
    if (!consistent_ || partner == pair.theirs) return;
    consistent_ = partner < 0;
    partner = pair.theirs;
    evidence_.push_back(pair);
  }
  bool consistent() const { return consistent_; }
  // The pairs that told something new. If consistent, one for each of our clusters that has rows.
  const std::vector<Pair>& evidence() const { return evidence_; }

 private:
  std::vector<i32> partners_;
  std::vector<Pair> evidence_;
  bool consistent_ = true;
};

// Keeps the `count` greatest, greatest first.
template <class Value>
void keep_greatest(std::vector<Value>& values, i64 count) {
  count = std::min(count, std::ssize(values));
  std::ranges::partial_sort(values, values.begin() + count, std::greater{});
  values.resize(count);
}

// The sum of parts of an inertia. Compensation turns an overflow into NaN.
inline double total_inertia(std::span<const double> parts) {
  Wide<double> total{};
  for (const double part : parts) total += part;
  return std::isnan(total.high) ? infinity<double>() : total.high;
}

}  // namespace smalt::kmeans
