// The QR factorisation as LAPACK stores it: R on and above the diagonal, and below it the vectors v
// of the reflections I - tau v v^H whose product is Q. Each v starts with a 1 that is not stored.
#pragma once

#include "kernels/tensor/factoring/columns.hpp"

namespace smalt::tensor {

// Reflects a column from row k down, with the vector below element (k, k). A collective.
template <class Number>
void reflect(const Group& group, Columns<Number> vectors, i64 k, Number tau, View<Number> column) {
  const View<Number> v = vectors.column(k, k + 1);
  const View<Number> rest = column.slice(k + 1, v.size());
  const Number head = column[k];
  const Number share = tau * (head + inner_product(group, v, rest));
  for (const i64 i : group.each(v.size())) {
    rest[i] = static_cast<Number>(rest[i]) - share * static_cast<Number>(v[i]);
  }
  if (group.rank() == 0) column[k] = head - share;
  group.barrier();
}

// Replaces a matrix by its factorisation. A collective.
template <class Number>
void triangularise(const Group& group, Columns<Number> a, View<Number> taus) {
  using T = RealOf<Number>;
  for (i64 k = 0; k < taus.size(); ++k) {
    const Number head = a.get(k, k);
    const T below = length_of(group, a.column(k, k + 1));
    const bool is_done = below == 0 && head == conjugate(head);
    // The sign that avoids cancellation.
    const T diagonal = -smalt::copysign(smalt::hypot(modulus(head), below), real_part(head));
    const Number tau = is_done ? Number{0} : (Number{diagonal} - head) / diagonal;
    if (group.rank() == 0) taus[k] = tau;
    if (is_done) continue;
    if (group.rank() == 0) a.set(k, k, diagonal);
    divide(group, a.column(k, k + 1), head - Number{diagonal});
    group.barrier();
    for (i64 j = k + 1; j < a.columns; ++j) reflect(group, a, k, conjugate(tau), a.column(j));
  }
  group.barrier();
}

// A group takes a whole matrix.
template <class Number>
struct Triangularise {
  static constexpr const char* kHeader = "kernels/tensor/factoring/householder.hpp";

  Columns<Number> matrices;
  View<Number> taus;

  void operator()(Group& group) const {
    const i64 steps = min(matrices.rows, matrices.columns);
    for (const i64 task : group.tasks(taus.size() / steps)) {
      triangularise(group, matrices.matrix(task), taus.slice(task * steps, steps));
    }
  }
};

// Multiplies matrices by Q or its adjoint, from the left. A group takes a column.
template <class Number>
struct Reflect {
  static constexpr const char* kHeader = "kernels/tensor/factoring/householder.hpp";

  Columns<Number> vectors;
  View<Number> taus;
  Columns<Number> matrices;
  i64 steps;
  bool adjoint;

  void operator()(Group& group) const {
    for (const i64 task : group.tasks(matrices.values.size() / matrices.rows)) {
      const i64 matrix = task / matrices.columns;
      for (i64 step = 0; step < steps; ++step) {
        const i64 k = adjoint ? step : steps - 1 - step;
        const Number tau = taus[matrix * steps + k];
        reflect(group, vectors.matrix(matrix), k, adjoint ? conjugate(tau) : tau,
                matrices.column(task));
      }
    }
  }
};

}  // namespace smalt::tensor
