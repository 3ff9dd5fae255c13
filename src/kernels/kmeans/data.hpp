// The caller's rows and weights, as kernels see them. T is the job's arithmetic, float or double;
// the arrays may be stored more narrowly, as float32, float16, bfloat16 or uint8. Widening is
// exact, and no result depends on how the values are stored.
#pragma once

#include "kernels/kmeans/real.hpp"

namespace smalt::kmeans {

// Of a matrix of float16, bfloat16 or float32. A CPU converts the first two at some length.
template <class T>
SMALT_OUTLINED T narrow_element(const void* data, i64 extent, DType dtype, i64 offset) {
  return Matrix{const_cast<void*>(data), 1, extent, 0, 1, dtype}.load(0, offset);
}

template <class T>
SMALT_INLINE T element(const Matrix& matrix, i64 row, i64 column) {
  if constexpr (is_same<T, double>) {
    if (matrix.dtype == DType::float64) {
      return matrix.values<const double>()[matrix.offset(row, column)];
    }
  }
  if (matrix.dtype == DType::uint8)
    return u8{matrix.values<const u8>()[matrix.offset(row, column)]};
#if !defined(__CUDACC__) && !defined(__SYCL_DEVICE_ONLY__)
  if (matrix.dtype != DType::float32)
    return narrow_element<T>(matrix.data, matrix.extent(), matrix.dtype,
                             matrix.offset(row, column));
#endif
  return matrix.load(row, column);
}

// How many neighbouring values a member takes at once, in loops that a CPU's compiler vectorises.
inline constexpr int kVectorWidth = target::Member::kSerial ? 16 : 1;

// Marks such a loop. GCC vectorises it only if it has not unrolled it first.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define SMALT_VECTORISE _Pragma("GCC unroll 1")
#else
#define SMALT_VECTORISE
#endif

// Whether the matrix holds T, in rows without gaps.
template <class T>
SMALT_INLINE bool is_usual(const Matrix& matrix) {
  return matrix.dtype == dtype_of<T> && matrix.column_stride == 1;
}

// Such a matrix, in a form that shows the compiler so: loads then need no branch, and vectorise.
template <class T>
SMALT_INLINE Matrix as_usual(const Matrix& matrix) {
  return {matrix.data, matrix.rows, matrix.columns, matrix.row_stride, 1, dtype_of<T>};
}

template <class T, class Body>
SMALT_INLINE void with_usual_type(const Matrix& matrix, const Body& body) {
  if (is_usual<T>(matrix)) return body(as_usual<T>(matrix));
  body(matrix);
}

// Calls `body` with a value of the type in which the matrix is stored.
template <class T, class Body>
SMALT_INLINE void with_stored_type(const Matrix& matrix, const Body& body) {
  if (matrix.dtype == dtype_of<T>) return body(T{});
  if (matrix.dtype == DType::uint8) return body(u8{});
  if constexpr (is_same<T, double>) {
    if (matrix.dtype == DType::float32) return body(float{});
  }
  if (matrix.dtype == DType::float16) return body(Half{});
  body(BFloat16{});
}

// For a GPU: reads the values at offset(0), offset(1) and so on, with no branch between the loads.
template <class T, int Count, class Offset>
SMALT_INLINE void load_values(const Matrix& matrix, const Offset& offset, T (&values)[Count]) {
  with_stored_type<T>(matrix, [&](auto type) {
    using Stored = decltype(type);
    SMALT_UNROLL_ON_GPU
    for (int i = 0; i < Count; ++i) {
      const Stored value = matrix.values<const Stored>()[offset(i)];
      values[i] = static_cast<T>(value);
    }
  });
}

// The same for a row's columns from `first` on, in wide loads where their address allows it. The
// last column stands in for any beyond it.
template <class T, int Count>
SMALT_INLINE void load_columns(const Matrix& matrix, i64 row, int first, T (&values)[Count]) {
  const auto last = static_cast<int>(matrix.columns) - 1;
  const i64 start = matrix.offset(row, first);
  bool is_done = false;
  with_stored_type<T>(matrix, [&](auto type) {
    using Stored = decltype(type);
    struct alignas(Count * sizeof(Stored) < 16 ? Count * sizeof(Stored) : 16) Piece {
      Stored values[Count];
    };
    const u64 address = reinterpret_cast<u64>(matrix.data) + start * sizeof(Stored);
    is_done =
        matrix.column_stride == 1 && first + Count - 1 <= last && address % alignof(Piece) == 0;
    if (!is_done) return;
    const Piece piece =
        matrix.values<const Stored>().slice(start, Count).template as<const Piece>()[0];
    SMALT_UNROLL_ON_GPU
    for (int i = 0; i < Count; ++i) values[i] = static_cast<T>(piece.values[i]);
  });
  if (!is_done)
    load_values(matrix, [&](int i) { return matrix.offset(row, min(first + i, last)); }, values);
}

// For a CPU: widens `count` values that follow each other in a row, or in rows without gaps.
template <class T>
SMALT_OUTLINED void widen(const Matrix& matrix, i64 row, i64 first, i64 count, T* __restrict to) {
  with_stored_type<T>(matrix, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(matrix.data) + matrix.offset(row, first);
    if (matrix.column_stride == 1) {
      for (i64 i = 0; i < count; ++i) to[i] = static_cast<T>(from[i]);
    } else {
      for (i64 i = 0; i < count; ++i, from += matrix.column_stride) to[i] = static_cast<T>(*from);
    }
  });
}

// For a CPU, whose hardware does not foresee a jump from one row to another.
SMALT_INLINE void prefetch_values([[maybe_unused]] const Matrix& matrix, [[maybe_unused]] i64 row,
                                  [[maybe_unused]] i64 first, [[maybe_unused]] i64 count) {
#if !defined(__CUDACC__) && !defined(__SYCL_DEVICE_ONLY__)
  constexpr i64 kLineBytes = 64;
  if (matrix.column_stride != 1) return;
  const i64 size = size_of(matrix.dtype);
  const u8* const start = static_cast<const u8*>(matrix.data) + matrix.offset(row, first) * size;
  for (i64 at = 0; at < count * size; at += kLineBytes) __builtin_prefetch(start + at, 0, 2);
#endif
}

// The same values, where they lie if the matrix is usual, and else in `buffer`.
template <class T>
SMALT_INLINE const T* row_values(const Matrix& matrix, i64 row, i64 first, i64 count, T* buffer) {
  if (is_usual<T>(matrix)) return static_cast<const T*>(matrix.data) + matrix.offset(row, first);
  widen(matrix, row, first, count, buffer);
  return buffer;
}

template <class T>
struct Data {
  Matrix rows;
  Matrix weights;  // One column, or no rows at all.
  // Powers of two that keep sums of weighted squared distances far from both ends of T's range.
  T scale;
  T weight_scale;

  SMALT_INLINE int columns() const { return static_cast<int>(rows.columns); }
  SMALT_INLINE bool weighted() const { return weights.rows != 0; }
  SMALT_INLINE T weight(i64 row) const { return weighted() ? element<T>(weights, row, 0) : T{1}; }
  SMALT_INLINE T scaled_weight(i64 row) const {
    return weighted() ? element<T>(weights, row, 0) * weight_scale : T{1};
  }
};

// Consecutive runs of rows. Floating-point totals are kept by span, so that they do not depend on
// how many groups share the work.
struct Spans {
  i64 rows;
  i64 length;

  constexpr i64 count() const { return ceil_div(rows, length); }
  constexpr i64 first(i64 span) const { return span * length; }
  constexpr i64 size(i64 span) const { return min(length, rows - first(span)); }
};

// The tasks of one launch. A long pass takes several, so that it can be interrupted. Kernels skip
// the others, since a loop from `first` costs TrySeeds a quarter of a GPU's warps in registers.
struct Tasks {
  i64 first;
  i64 end;

  constexpr bool has(i64 task) const { return task >= first && task < end; }
};

// A team is the members that work on one row together; a group holds several. This is the
// portable team. Back ends define wider ones, whose reductions give every member the same value.
struct Solo {
  static constexpr int kSize = 1;

  static constexpr int rank() { return 0; }
  template <class Value, class Combine>
  static SMALT_INLINE Value reduce(Value value, Combine /*combine*/) {
    return value;
  }
};

template <class Team, class Value>
SMALT_INLINE Value team_sum(Value value) {
  return Team::reduce(value, [](Value a, Value b) { return a + b; });
}

template <class Team, class Value>
SMALT_INLINE Value team_max(Value value) {
  return Team::reduce(value, [](Value a, Value b) { return max(a, b); });
}

// This member's part of `total` columns that its team divides.
template <class Team>
SMALT_INLINE Range<int> team_columns(int total) {
  return {Team::rank(), total, Team::kSize};
}

// This team's part of `total` rows that its group divides.
template <class Team>
SMALT_INLINE Range<i64> team_rows(const Group& group, i64 total) {
  return {group.rank() / Team::kSize, total, group.size() / Team::kSize};
}

}  // namespace smalt::kmeans
