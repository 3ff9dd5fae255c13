// What the factorisations share: column-major matrices of real or complex numbers, and operations
// on their columns that the members of a group divide.
#pragma once

#include "kernels/tensor/complex.hpp"

namespace smalt::tensor {

// One dense column-major matrix, or a batch of them.
template <class Number>
struct Columns {
  View<Number> values;
  i64 rows;
  i64 columns;

  SMALT_INLINE Columns matrix(i64 index) const {
    return {values.slice(index * rows * columns, rows * columns), rows, columns};
  }
  // From row `first` down.
  SMALT_INLINE View<Number> column(i64 j, i64 first = 0) const {
    return values.slice(j * rows + first, rows - first);
  }
  SMALT_INLINE Number get(i64 i, i64 j) const { return values[j * rows + i]; }
  SMALT_INLINE void set(i64 i, i64 j, Number value) const { values[j * rows + i] = value; }
};

// Divides two nested loops among a group: teams share the outer, and a team's members the inner.
class Teams {
 public:
  explicit Teams(const Group& group)
      : rank_(group.rank()),
        members_(group.size() % 32 == 0 ? 32 : group.size()),
        size_(group.size()) {}

  SMALT_INLINE Range<i64> outer(i64 first, i64 last) const {
    return {first + rank_ / members_, last, size_ / members_};
  }
  SMALT_INLINE Range<i64> inner(i64 first, i64 last) const {
    return {first + rank_ % members_, last, members_};
  }

 private:
  int rank_;
  int members_;
  int size_;
};

// The sum of conjugate(x[i]) * y[i]. A collective.
template <class Number>
Number inner_product(const Group& group, View<Number> x, View<Number> y) {
  Number sum{0};
  for (const i64 i : group.each(x.size())) {
    sum = sum + conjugate(static_cast<Number>(x[i])) * static_cast<Number>(y[i]);
  }
  return group.reduce(sum, [](Number a, Number b) { return a + b; });
}

// x /= divisor
template <class Number, class Divisor>
void divide(const Group& group, View<Number> x, Divisor divisor) {
  for (const i64 i : group.each(x.size())) x[i] = static_cast<Number>(x[i]) / divisor;
}

// A power of two near the largest part, by which values can be divided exactly, and then squared
// without overflow. It is 1 if they are all zero, and not finite if any is not. A collective.
template <class Number>
RealOf<Number> scale_of(const Group& group, View<Number> x) {
  using T = RealOf<Number>;
  const View<T> parts = x.template as<T>();
  T largest = 0;
  for (const i64 i : group.each(parts.size())) {
    const T part = parts[i];
    largest = max(largest, is_finite(part) ? smalt::abs(part) : infinity<T>());
  }
  largest = group.max(largest);
  return largest == 0 ? 1 : smalt::exp2(smalt::floor(smalt::log2(largest / (largest > 1 ? 2 : 1))));
}

// The Euclidean length. A collective.
template <class Number>
RealOf<Number> length_of(const Group& group, View<Number> x) {
  const RealOf<Number> scale = scale_of(group, x);
  RealOf<Number> sum = 0;
  for (const i64 i : group.each(x.size()))
    sum += squared_modulus(static_cast<Number>(x[i]) / scale);
  return scale * smalt::sqrt(group.sum(sum));
}

}  // namespace smalt::tensor
