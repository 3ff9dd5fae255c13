// Eigenvalues and singular values by Jacobi's rotations, which are accurate, need no shifts, and
// turn many pairs of columns at once. A group takes a whole matrix.
#pragma once

#include "kernels/tensor/factoring/householder.hpp"

namespace smalt::tensor {

namespace jacobi {

// Convergence is quadratic, and takes under 20 sweeps in practice.
inline constexpr int kMostSweeps = 60;

struct Pair {
  i64 p;
  i64 q;
};

// A sweep is a round-robin tournament: the pairs of one round share no column. With an odd number
// of columns, one pair of each round has a q that does not exist.
constexpr i64 rounds_for(i64 columns) { return round_up(columns, 2) - 1; }
constexpr Pair pair_of(i64 round, i64 table, i64 columns) {
  const i64 seats = rounds_for(columns);
  return {(round + table) % seats, table == 0 ? seats : (round + seats - table) % seats};
}

// The unitary change of two columns that diagonalises [[pp, pq], [conjugate(pq), qq]].
template <class Number>
struct Rotation {
  using T = RealOf<Number>;

  Number sine;
  Number versine;  // 1 - cosine. Adding a small change to each value keeps rounding errors small.

  static Rotation diagonalising(T pp, T qq, Number pq) {
    const T size = modulus(pq);
    const T gap = (qq - pp) / 2;
    const T tangent = size / (gap + smalt::copysign(smalt::hypot(gap, size), gap));
    const T secant = smalt::sqrt(1 + tangent * tangent);
    return {pq / size * (tangent / secant), tangent * tangent / (secant * (1 + secant))};
  }

  bool is_identity() const { return sine == Number{0}; }
  Rotation for_rows() const { return {conjugate(sine), versine}; }

  SMALT_INLINE void apply(View<Number> values, i64 at_p, i64 at_q) const {
    const Number p = values[at_p];
    const Number q = values[at_q];
    values[at_p] = p - (p * real_part(versine) + conjugate(sine) * q);
    values[at_q] = q - (q * real_part(versine) - sine * p);
  }
};

// Applies a round's rotations to the columns of a square matrix, or to its rows.
template <class Number>
void rotate(const Group& group, Columns<Number> a, View<Rotation<Number>> rotations, i64 round,
            bool rows = false) {
  const i64 size = a.rows;
  const Teams teams(group);
  for (const i64 table : teams.outer(0, rotations.size())) {
    const Rotation<Number> rotation = rotations[table];
    if (rotation.is_identity()) continue;
    const auto [p, q] = pair_of(round, table, size);
    if (rows) {
      for (const i64 j : teams.inner(0, size))
        rotation.for_rows().apply(a.values, j * size + p, j * size + q);
    } else {
      for (const i64 i : teams.inner(0, size)) rotation.apply(a.values, p * size + i, q * size + i);
    }
  }
  group.barrier();
}

template <class Number>
void set_identity(const Group& group, Columns<Number> a) {
  for (i64 j = 0; j < a.columns; ++j) {
    for (const i64 i : group.each(a.rows)) a.set(i, j, static_cast<RealOf<Number>>(i == j));
  }
}

// Where element j belongs in ascending order. Equal ones keep their order.
template <class Key>
i64 place_in_order(i64 j, i64 count, const Key& key) {
  i64 place = 0;
  for (i64 i = 0; i < count; ++i) place += key(i) < key(j) || (key(i) == key(j) && i < j);
  return place;
}

// Runs sweeps until one changes nothing, and says whether that happened. `choose(p, q)` gives a
// pair's rotation, and `apply(round)` applies a round's.
template <class Number, class Choose, class Apply>
bool converge(const Group& group, i64 size, View<Rotation<Number>> rotations, const Choose& choose,
              const Apply& apply) {
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    bool changed = false;
    for (i64 round = 0; round < rounds_for(size); ++round) {
      int count = 0;
      for (const i64 table : group.each(rotations.size())) {
        const auto [p, q] = pair_of(round, table, size);
        const Rotation<Number> rotation = q < size ? choose(p, q) : Rotation<Number>{};
        rotations[table] = rotation;
        count += !rotation.is_identity();
      }
      if (group.sum(count) == 0) continue;
      changed = true;
      apply(round);
    }
    if (!changed) return true;
  }
  return false;
}

// A group's temporary values: two square matrices, a round's rotations and two vectors.
template <class Number>
struct Workspace {
  static constexpr i64 size_for(i64 n) { return 2 * n * n + round_up(n, 2) + 2 * n; }

  Workspace(const Group& group, View<Number> all, i64 n) {
    const View<Number> own = all.slice(group.index() * size_for(n), size_for(n));
    square = {own.slice(0, n * n), n, n};
    basis = {own.slice(n * n, n * n), n, n};
    rotations = own.slice(2 * n * n, round_up(n, 2)).template as<Rotation<Number>>();
    first = own.slice(size_for(n) - 2 * n, n);
    second = own.slice(size_for(n) - n, n);
  }

  Columns<Number> square;
  Columns<Number> basis;
  View<Rotation<Number>> rotations;
  View<Number> first;
  View<Number> second;
};

}  // namespace jacobi

// Replaces Hermitian matrices, of which one triangle is read, by their eigenvectors.
template <class Number>
struct Diagonalise {
  static constexpr const char* kHeader = "kernels/tensor/factoring/jacobi.hpp";
  using T = RealOf<Number>;

  Columns<Number> matrices;
  View<T> eigenvalues;  // Ascending.
  View<i32> failures;   // 1 for a matrix that is not finite.
  View<Number> workspaces;
  bool upper;

  void operator()(Group& group) const {
    const i64 n = matrices.rows;
    const jacobi::Workspace<Number> work(group, workspaces, n);
    const Columns<Number> a = work.square;
    for (const i64 task : group.tasks(failures.size())) {
      const Columns<Number> given = matrices.matrix(task);
      for (i64 j = 0; j < n; ++j) {
        for (const i64 i : group.each(n)) {
          const Number value = (i < j) == upper ? given.get(i, j) : conjugate(given.get(j, i));
          a.set(i, j, i == j ? Number{real_part(value)} : value);
        }
      }
      jacobi::set_identity(group, work.basis);
      group.barrier();
      const T scale = scale_of(group, a.values);
      divide(group, a.values, scale);
      group.barrier();
      const bool converged = is_finite(scale) && converge(group, work);
      const auto value_of = [&](i64 j) { return real_part(a.get(j, j)); };
      for (i64 j = 0; j < n; ++j) {
        const i64 place = converged ? jacobi::place_in_order(j, n, value_of) : j;
        if (group.rank() == 0) eigenvalues[task * n + place] = value_of(j) * scale;
        for (const i64 i : group.each(n)) given.set(i, place, work.basis.get(i, j));
      }
      if (group.rank() == 0) failures[task] = converged ? 0 : 1;
      group.barrier();
    }
  }

 private:
  static bool converge(const Group& group, const jacobi::Workspace<Number>& work) {
    const Columns<Number> a = work.square;
    // The largest element is near 1, so what is left changes no eigenvalue by a rounding error.
    const T negligible = kEpsilon<T> / static_cast<T>(8 * a.rows);
    const auto choose = [&](i64 p, i64 q) {
      return taxicab_size(a.get(p, q)) <= negligible
                 ? jacobi::Rotation<Number>{}
                 : jacobi::Rotation<Number>::diagonalising(real_part(a.get(p, p)),
                                                           real_part(a.get(q, q)), a.get(p, q));
    };
    return jacobi::converge(group, a.rows, work.rotations, choose, [&](i64 round) {
      jacobi::rotate(group, work.basis, work.rotations, round);
      jacobi::rotate(group, a, work.rotations, round);
      jacobi::rotate(group, a, work.rotations, round, true);
      // Rounding would leave these above the threshold for ever.
      for (const i64 table : group.each(work.rotations.size())) {
        const auto [p, q] = jacobi::pair_of(round, table, a.rows);
        if (q == a.rows) continue;
        a.set(p, q, T{0});
        a.set(q, p, T{0});
      }
      group.barrier();
    });
  }
};

// The singular value decomposition A = U S V^H of matrices with no more columns than rows.
//
// A = Q R first. Rotations V then make the columns of R V orthogonal, and their lengths are S. A
// second QR factorisation, of those columns in descending order, gives them unit length and
// completes them to a basis where A has a lower rank.
template <class Number>
struct SingularValues {
  static constexpr const char* kHeader = "kernels/tensor/factoring/jacobi.hpp";
  using T = RealOf<Number>;

  Columns<Number> matrices;  // They are overwritten.
  Columns<Number> left;      // U, with as many columns as are wanted; perhaps none.
  Columns<Number> right;     // V, which is needed in any case.
  View<T> values;            // Descending.
  View<i32> failures;        // 1 for a matrix that is not finite.
  View<Number> workspaces;

  void operator()(Group& group) const {
    const i64 n = matrices.columns;
    const jacobi::Workspace<Number> work(group, workspaces, n);
    for (const i64 task : group.tasks(failures.size())) {
      const Columns<Number> a = matrices.matrix(task);
      const T scale = scale_of(group, a.values);
      divide(group, a.values, scale);
      group.barrier();
      triangularise(group, a, work.first);
      for (i64 j = 0; j < n; ++j) {
        for (const i64 i : group.each(n)) work.square.set(i, j, i <= j ? a.get(i, j) : Number{0});
      }
      jacobi::set_identity(group, work.basis);
      group.barrier();
      const bool converged = is_finite(scale) && orthogonalise(group, work);
      if (group.rank() == 0) failures[task] = converged ? 0 : 1;
      for (i64 j = 0; j < n; ++j) {
        const T length = length_of(group, work.square.column(j));
        if (group.rank() == 0) work.second[j] = length;
      }
      group.barrier();
      const auto key = [&](i64 j) { return -real_part(static_cast<Number>(work.second[j])); };
      const auto sort = [&](Columns<Number> to, Columns<Number> from) {
        for (i64 j = 0; j < n; ++j) {
          const i64 place = converged ? jacobi::place_in_order(j, n, key) : j;
          if (group.rank() == 0) values[task * n + place] = -key(j) * scale;
          for (const i64 i : group.each(n)) to.set(i, place, from.get(i, j));
        }
        group.barrier();
      };
      sort(right.matrix(task), work.basis);
      if (left.columns == 0) continue;
      sort(work.basis, work.square);
      find_left(group, left.matrix(task), a, work);
    }
  }

 private:
  static bool orthogonalise(const Group& group, const jacobi::Workspace<Number>& work) {
    const Columns<Number> r = work.square;
    // Above the rounding errors of a rotation and a product, or some pairs would turn for ever.
    const T tolerance = 4 * kEpsilon<T> * smalt::sqrt(static_cast<T>(r.rows));
    // The largest element was near 1. Shorter columns than this are rounding errors, and need not
    // be orthogonal.
    constexpr T kNoise = kEpsilon<T> * kEpsilon<T>;
    const auto choose = [&](i64 p, i64 q) {
      T pp = 0;
      T qq = 0;
      Number pq{0};
      for (i64 i = 0; i < r.rows; ++i) {
        pp += squared_modulus(r.get(i, p));
        qq += squared_modulus(r.get(i, q));
        pq = pq + conjugate(r.get(i, p)) * r.get(i, q);
      }
      const bool is_done = min(pp, qq) <= kNoise * kNoise ||
                           modulus(pq) <= tolerance * smalt::sqrt(pp) * smalt::sqrt(qq);
      return is_done ? jacobi::Rotation<Number>{}
                     : jacobi::Rotation<Number>::diagonalising(pp, qq, pq);
    };
    return jacobi::converge(group, r.rows, work.rotations, choose, [&](i64 round) {
      jacobi::rotate(group, work.basis, work.rotations, round);
      jacobi::rotate(group, r, work.rotations, round);
    });
  }

  // `work.basis` holds the sorted columns of R V, and `work.first` the taus of `factored`.
  static void find_left(const Group& group, Columns<Number> u, Columns<Number> factored,
                        const jacobi::Workspace<Number>& work) {
    const i64 n = factored.columns;
    triangularise(group, work.basis, work.second);
    for (i64 j = 0; j < u.columns; ++j) {
      const T sign = j < n && real_part(work.basis.get(j, j)) < 0 ? -1 : 1;
      for (const i64 i : group.each(u.rows)) u.set(i, j, i == j ? sign : T{0});
      group.barrier();
      for (i64 k = j < n ? j : -1; k >= 0; --k) {
        reflect(group, work.basis, k, static_cast<Number>(work.second[k]), u.column(j));
      }
      for (i64 k = n - 1; k >= 0; --k) {
        reflect(group, factored, k, static_cast<Number>(work.first[k]), u.column(j));
      }
    }
  }
};

}  // namespace smalt::tensor
