// The rows as the cosine metric sees them. Everything else then works as for the Euclidean one.
#pragma once

#include <span>

#include "kernels/kmeans/data.hpp"
#include "smalt/buffer.hpp"

namespace smalt::kmeans {

// A copy of rows at unit length, with weights in which a row of zeros has none.
template <class T>
class UnitRows {
 public:
  UnitRows(const Queue& queue, const Data<T>& data);

  Matrix rows() const { return rows_.matrix(is_zero_.size(), rows_.size() / is_zero_.size()); }
  Matrix weights() const { return weights_.matrix(is_zero_.size(), 1); }

  View<const u8> is_zero() const { return is_zero_.view(); }

  // These correct the results for rows of zeros.
  void mend_labels(const Queue& queue, View<i32> labels) const;
  void mend_distances(const Queue& queue, const Matrix& distances) const;

 private:
  Buffer<T> rows_;
  Buffer<T> weights_;
  Buffer<u8> is_zero_;
};

// The same for row-major rows on the host. Returns the indices of the rows of zeros.
template <class T>
std::vector<i64> scale_to_unit_length(std::span<T> rows, i64 columns);

// Both throw if a centre is all zeros.
template <class T>
void require_directions(std::span<const T> centres, i64 columns);
template <class T>
void scale_centres(std::span<T> centres, i64 columns);

}  // namespace smalt::kmeans
