// Whole rows of an array, one for each member. See docs/networks-in-kernels.md.
#pragma once

#include "smalt/kernel/group.hpp"
#include "smalt/kernel/strided_view.hpp"

namespace smalt {

// A row, such as a point or a network's outputs for it.
template <int Count>
struct Floats {
  float value[Count];

  static constexpr int size() { return Count; }
  SMALT_INLINE float& operator[](int i) { return value[i]; }
  SMALT_INLINE float operator[](int i) const { return value[i]; }
};

// The first `Count` elements of a row, or zeros unless `active`. A team shares the work where that
// is faster, so all its members must call.
template <int Count, class T, class Member = target::Member>
SMALT_INLINE Floats<Count> load_row(const Group& group, const StridedView<T, 2>& array,
                                    Subscript row, bool active = true) {
  group.check_team(row.site);
  Floats<Count> values{};
  if constexpr (requires { typename Member::template Rows<T, Count>; }) {
    const T* const first = active ? array[row].data() : nullptr;
    using Rows = typename Member::template Rows<Plain<T>, Count>;
    if (Rows::load(first, array.stride(1), values.value)) return values;
  }
  if (!active) return values;
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = static_cast<float>(Plain<T>(array(row, i)));
  return values;
}

// The reverse, which does nothing unless `active`.
template <int Count, class T, class Member = target::Member>
SMALT_INLINE void store_row(const Group& group, const StridedView<T, 2>& array, Subscript row,
                            const Floats<Count>& values, bool active = true) {
  group.check_team(row.site);
  if constexpr (requires { typename Member::template Rows<T, Count>; }) {
    T* const first = active ? array[row].data() : nullptr;
    if (Member::template Rows<T, Count>::store(first, array.stride(1), values.value)) return;
  }
  if (!active) return;
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) array(row, i) = static_cast<T>(values[i]);
}

}  // namespace smalt
