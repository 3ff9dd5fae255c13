// A first look at a source's rows, which checks them and settles its units.
#pragma once

#include "kmeans/algorithm/source.hpp"

namespace smalt::kmeans {

// Where most rows lie, judged from a few of them.
template <class T>
struct SampleStats {
  explicit SampleStats(Source<T>& source);
  SampleStats(Source<T>& source, const std::vector<i64>& sample);

  // See Units. `otherwise` is a magnitude that serves if the sample has no spread.
  T bulk_scale(T otherwise) const {
    return scale_for<T>(radius > 0 ? radius : otherwise, kFrameRadiusBits);
  }

  std::vector<T> origin;
  Total radius = 0;
  T largest = 0;
  T least_size = 0;  // Of the rows' largest values, zeros aside; zero if there are few such rows.
};

// Of the rows that have a weight, without any that lie beyond a great gap, as fill values do.
struct Moments {
  std::vector<double> mean;
  Total mean_variance = 0;  // Over the columns.
};

// The sums' format, which depends on the columns' ranges alone.
struct SumsFormat {
  std::vector<i32> bottoms;
  int depth = 1;
};

template <class T>
class Survey {
 public:
  // Throws if a value is not finite. Distances to points as large as `reach` will not overflow.
  explicit Survey(Source<T>& source, T reach = 0, i64 sample_rows = kSampleRows);

  // Settles the units from a few rows, and checks nothing. They serve for labels, which are exact
  // in any units.
  static void glance(Source<T>& source, T reach);

  // For any source of the same rows.
  const Units<T>& units() const { return units_; }
  bool has_negative_weight() const { return stats_.back().lowest < 0; }
  bool has_weight() const { return !weighted_ || stats_.back().largest != 0; }
  // Throws if every weight is zero.
  void require_weight() const;
  // Whether the squared distances from the rows to these points are all in range at the bulk scale.
  bool bulk_scale_suits(std::span<const T> points) const;

  // Looks again only if some rows may have to be left out.
  Moments moments(Source<T>& source) const;
  SumsFormat sums_format() const;

 private:
  std::span<const ColumnStats<T>> columns() const { return {stats_.data(), stats_.size() - 1}; }

  bool weighted_;
  SampleStats<T> near_;
  std::vector<ColumnStats<T>> stats_;
  ColumnStats<T> extremes_;  // The magnitudes of all the columns together.
  Units<T> units_;
};

}  // namespace smalt::kmeans
