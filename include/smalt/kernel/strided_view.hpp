// Views with several axes, whose indices the emulator checks one by one.
#pragma once

#include "smalt/kernel/view.hpp"

namespace smalt {

// Strides count elements and are not negative. The layout is the same on every target.
template <class T, int Rank>
class StridedView {
  static_assert(Rank >= 1 && Rank <= 4, "a StridedView has one to four axes");

 public:
  StridedView() = default;
  constexpr StridedView(T* data, const i64* sizes, const i64* strides) : data_(data) {
    for (int axis = 0; axis < Rank; ++axis) {
      sizes_[axis] = sizes[axis];
      strides_[axis] = strides[axis];
    }
  }

  constexpr i64 size(int axis) const { return sizes_[axis]; }
  constexpr i64 stride(int axis) const { return strides_[axis]; }
  constexpr i64 size() const {
    i64 count = 1;
    for (const i64 size : sizes_) count *= size;
    return count;
  }
  constexpr bool empty() const { return size() == 0; }
  constexpr T* data() const { return data_; }

  template <class... Others>
  SMALT_INLINE decltype(auto) operator()(Subscript first, const Others&... others) const {
    return at(first, others...)[Subscript(0, first.site)];
  }

  // The element as a View of length one, which is what atomics take.
  template <class... Others>
  SMALT_INLINE View<T> at(Subscript first, const Others&... others) const {
    static_assert(1 + sizeof...(Others) == Rank, "give one index for each axis");
    const i64 index[] = {first.value, static_cast<i64>(others)...};
    target::check_axes(data_, sizes_, Rank, index, Rank, first.site);
    i64 offset = 0;
    SMALT_UNROLL
    for (int axis = 0; axis < Rank; ++axis) offset += index[axis] * strides_[axis];
    return {data_ + offset, 1};
  }

  // One place along the first axis: a view with an axis less, or in the end an element.
  SMALT_INLINE decltype(auto) operator[](Subscript index) const {
    if constexpr (Rank == 1) {
      return (*this)(index);
    } else {
      target::check_axes(data_, sizes_, Rank, &index.value, 1, index.site);
      return StridedView<T, Rank - 1>(data_ + index.value * strides_[0], sizes_ + 1, strides_ + 1);
    }
  }

 private:
  T* data_ = nullptr;
  i64 sizes_[Rank] = {};
  i64 strides_[Rank] = {};
};

namespace detail {
template <class T, int Rank>
struct ViewOfRank {
  using type = StridedView<T, Rank>;
};
template <class T>
struct ViewOfRank<T, 0> {
  using type = View<T>;
};
}  // namespace detail

// A View, or with a rank a StridedView, of which the kernel writes every element. For a kernel that
// is called from Python, the emulator checks that it does.
template <class T, int Rank = 0>
using Output = typename detail::ViewOfRank<T, Rank>::type;

}  // namespace smalt
