// Scans and sorting, over dense lines.
#pragma once

#include "kernels/tensor/fold.hpp"

namespace smalt::tensor {

// Scans the middle dimension of [outer, length, inner] in chunks. A first launch writes only the
// chunks' totals; once those are scanned too, a second starts each chunk from the one before.
template <class T>
struct Scan {
  static constexpr const char* kHeader = "kernels/tensor/order.hpp";
  static constexpr i64 kChunk = 64;

  View<T> values;
  View<T> totals;  // [outer, chunks, inner]
  i64 length;
  i64 inner;
  Fold fold;
  bool logarithms;  // A sum of values that are given and wanted as logarithms.
  bool totals_only;

  void operator()(Group& group) const {
    const i64 chunks = ceil_div(length, kChunk);
    for (const i64 item : group.items(values.size() / length * chunks)) {
      const i64 chunk = item / inner % chunks;
      const i64 line = item / inner / chunks * length * inner + item % inner;
      const bool carries = !totals_only && chunk > 0;
      T total = carries ? static_cast<T>(totals[item - inner]) : T{};
      for (i64 i = chunk * kChunk; i < min((chunk + 1) * kChunk, length); ++i) {
        const T value = values[line + i * inner];
        total = carries || i > chunk * kChunk ? combine(total, value) : value;
        if (!totals_only) values[line + i * inner] = total;
      }
      if (totals_only) totals[item] = total;
    }
  }

 private:
  T combine(T a, T b) const {
    if constexpr (is_real<T>) {
      if (logarithms) return LogAddExp::at(a, b);
    }
    return folded(fold, a, b);
  }
};

// One pass of a stable merge sort, in which NaN is the largest value. A member finds by bisection
// where its chunk of the result starts in two sorted parts of `width`.
template <class T>
struct Merge {
  static constexpr const char* kHeader = "kernels/tensor/order.hpp";

  View<const T> keys;
  View<const i64> origins;  // Empty in the first pass.
  View<T> merged_keys;
  View<i64> merged_origins;
  i64 length;
  i64 width;
  i64 chunk;  // Divides twice the width.
  bool descending;

  void operator()(Group& group) const {
    const i64 chunks = ceil_div(length, chunk);
    for (const i64 item : group.items(keys.size() / length * chunks)) {
      const i64 line = item / chunks * length;
      const i64 first = line + item % chunks * chunk;
      const i64 begin = first - (first - line) % (2 * width);
      const i64 middle = min(begin + width, line + length);
      const i64 end = min(middle + width, line + length);

      i64 left = max(begin, first - (end - middle));
      for (i64 high = min(first, middle); left < high;) {
        const i64 guess = (left + high) / 2;
        if (precedes(middle + first - guess - 1, guess)) {
          high = guess;
        } else {
          left = guess + 1;
        }
      }
      i64 right = middle + first - left;
      for (i64 to = first; to < min(first + chunk, end); ++to) {
        const i64 from =
            right < end && (left == middle || precedes(right, left)) ? right++ : left++;
        merged_keys[to] = keys[from];
        merged_origins[to] = origins.empty() ? from - line : origins[from];
      }
    }
  }

 private:
  bool precedes(i64 one, i64 other) const {
    const T a = keys[descending ? other : one];
    const T b = keys[descending ? one : other];
    return a < b || (is_nan(b) && !is_nan(a));
  }
};

}  // namespace smalt::tensor
