// A first look at a source's rows, which checks them and settles its units.
#pragma once

#include "kmeans/source.hpp"

namespace smalt::kmeans {

template <class T>
class Survey {
 public:
  // Throws if a value is not finite. Distances to points as large as `reach` will not overflow.
  explicit Survey(Source<T>& source, T reach = 0);

  // Settles the units from a few rows, and checks nothing. They serve for labels, which are exact
  // in any units.
  static void glance(Source<T>& source, T reach);

  const Units<T>& units() const { return units_; }
  bool has_negative_weight() const { return facts_.back().lowest < 0; }
  // The mean of the columns' variances, in the units of distance().
  double mean_variance() const { return mean_variance_; }

  // The sums' format, which depends on the columns' ranges alone.
  struct SumsFormat {
    std::vector<i32> bottoms;
    int depth;
  };
  SumsFormat sums_format() const;

 private:
  std::span<const ColumnFacts<T>> columns() const { return {facts_.data(), facts_.size() - 1}; }
  void look(Source<T>& source, T scale);

  bool weighted_;
  Units<T> units_;
  std::vector<ColumnFacts<T>> facts_;
  double mean_variance_ = 0;
};

}  // namespace smalt::kmeans
