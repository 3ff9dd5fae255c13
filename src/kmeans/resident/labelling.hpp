// The labels of a Dataset's rows.
#pragma once

#include <numeric>

#include "kmeans/resident/dataset.hpp"

namespace smalt::kmeans {

template <class T>
class DeviceLabelling final : public Labelling<T> {
 public:
  explicit DeviceLabelling(const Dataset<T>& dataset);

  void reset() override;
  void release() override { assigner_.reset(); }
  void assign(const Centres<T>& centres, const Sums& sums) override;
  View<const u8> touched() const override { return assigner_->touched(); }
  Total inertia(const Centres<T>& centres) override;
  FarRows<T> farthest(const Centres<T>& centres, i64 count) override;
  void keep() override { kept_ = std::move(labels_); }
  // These two read only as many labels as it takes to know.
  bool refines_kept() override;
  i64 distinct_kept() override;
  void deliver_kept(const ArrayRef& to) override;

  // See Assigner::reload.
  void reload() {
    if (assigner_) assigner_->reload();
  }

  const Buffer<i32>& labels() const { return labels_; }

 private:
  Pass<T> pass(const Centres<T>& centres, const Sums& sums = {}) const;
  // One for each of the dataset's spans. `distances` may be empty.
  template <class Arithmetic>
  std::vector<SpanCost<Arithmetic>> costs(const Centres<T>& centres,
                                          View<typename Arithmetic::Square> distances) const;
  // These two are in the arithmetic's units.
  template <class Arithmetic>
  Total inertia_in(const Centres<T>& centres) const;
  template <class Arithmetic>
  std::vector<std::pair<Total, i64>> farthest_in(const Centres<T>& centres, i64 count) const;

  const Dataset<T>& dataset_;
  std::unique_ptr<Assigner<T>> assigner_;
  Buffer<i32> labels_;
  Buffer<i32> kept_;
};

// Finds out, row by row, whether each of our clusters lies within one of theirs.
class LabelMapping {
 public:
  struct Pair {
    i32 ours;
    i32 theirs;
  };

  explicit LabelMapping(int clusters) : targets_(clusters, -1) {}

  void add(Pair pair) {
    i32& target = targets_[pair.ours];
    if (!consistent_ || target == pair.theirs) return;
    consistent_ = target < 0;
    target = pair.theirs;
    evidence_.push_back(pair);
  }
  bool consistent() const { return consistent_; }
  // The pairs that told something new. If consistent, one for each of our clusters that has rows.
  const std::vector<Pair>& evidence() const { return evidence_; }

 private:
  std::vector<i32> targets_;
  std::vector<Pair> evidence_;
  bool consistent_ = true;
};

// Pairs the labels of consecutive rows from `first` on, but not those of rows without weight.
template <class T>
void add_label_pairs(LabelMapping& mapping, const Queue& queue, const Input& input,
                     const Units<T>& units, i64 first, std::span<const i32> ours,
                     std::span<const i32> theirs) {
  // In pieces, so that their indices take little memory.
  const Spans reads{std::ssize(ours), ceil_div(std::ssize(ours), 16)};
  std::vector<i64> rows;
  for (i64 read = 0; read < reads.count(); ++read) {
    std::vector<T> weights;
    if (units.has_weightless) {
      rows.resize(reads.size(read));
      std::iota(rows.begin(), rows.end(), first + reads.first(read));
      weights = read_weights<T>(queue, input, rows);
    }
    for (i64 slot = 0, at = reads.first(read); slot < reads.size(read); ++slot, ++at) {
      if (weights.empty() || weights[slot] != 0) mapping.add({ours[at], theirs[at]});
    }
  }
}

// Keeps the `count` greatest, greatest first.
template <class Value>
void keep_greatest(std::vector<Value>& values, i64 count) {
  count = std::min(count, std::ssize(values));
  std::ranges::partial_sort(values, values.begin() + count, std::greater{});
  values.resize(count);
}

}  // namespace smalt::kmeans
