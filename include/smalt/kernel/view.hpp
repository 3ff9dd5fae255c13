// How kernels reach memory: free on hardware, checked on the emulator.
#pragma once

#include "smalt/kernel/target.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt {

using Site = target::Site;

// An index that remembers where it was written, since operator[] takes no default arguments.
struct Subscript {
  template <class Integer>
  // NOLINTNEXTLINE(google-explicit-constructor): callers write plain integers.
  SMALT_INLINE Subscript(const Integer& index, Site where = Site::here())
      : value(static_cast<i64>(index)), site(where) {}

  i64 value;
  Site site;
};

// `size` consecutive values in device memory or a scratchpad. The layout is the same on every
// target, so the host builds views and passes them in a kernel's arguments.
template <class T>
class View {
 public:
  View() = default;
  constexpr View(T* data, i64 size) : data_(data), size_(size) {}

  template <class Mutable>
    requires(is_same<T, const Mutable>)
  // NOLINTNEXTLINE(google-explicit-constructor): as T* converts to const T*.
  constexpr View(View<Mutable> other) : data_(other.data()), size_(other.size()) {}

  constexpr i64 size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }

  SMALT_INLINE decltype(auto) operator[](Subscript index) const {
    return target::element(data_, size_, index.value, index.site);
  }

  // `count` values from `first` on. Unless there are none, they must lie within this view.
  constexpr View slice(i64 first, i64 count, Site site = Site::here()) const {
    target::check_slice(data_, size_, first, count, site);
    return {data_ + first, count};
  }

  // The same bytes as another type, for which they must be aligned.
  template <class Other>
  View<Other> as() const {
    return {reinterpret_cast<Other*>(data_), size_ * i64{sizeof(T)} / i64{sizeof(Other)}};
  }

  // For the host and for tuned kernels. The emulator cannot check accesses made through it.
  constexpr T* data() const { return data_; }

 private:
  T* data_ = nullptr;
  i64 size_ = 0;
};

}  // namespace smalt
