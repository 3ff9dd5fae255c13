// What indexing a mutable view gives on the emulator, in place of hardware's T&.
//
// A Reference holds the value that the element had when it was indexed. As a temporary, which is
// what `view[i]` is, assigning to it stores to the element. Once it has a name, as in
// `auto a = view[i]`, it is an ordinary variable. Either way the source means what it does on
// hardware, or does not compile.
#pragma once

#include <type_traits>

#include "smalt/kernel/target/emu_machine.hpp"

namespace smalt::target {

// Views may reinterpret memory, so values travel as bytes.
template <class T>
SMALT_INLINE T read_value(const T* address) {
  struct Bytes {
    u8 bytes[sizeof(T)];
  } copy;
  __builtin_memcpy(&copy, address, sizeof(T));
  return __builtin_bit_cast(T, copy);
}

template <class T>
SMALT_INLINE void write_value(T* address, const T& value) {
  __builtin_memcpy(static_cast<void*>(address), &value, sizeof(T));
}

// NOLINTBEGIN(google-explicit-constructor): these stand in for a T.
template <class T>
struct Scalar {
  T value;
  operator T() const { return value; }
};

// A struct is its own base, which keeps its members and conversions.
template <class T>
using Snapshot = std::conditional_t<std::is_class_v<T>, T, Scalar<T>>;

template <class T>
class Reference : public Snapshot<T> {
 public:
  Reference(T* address, Site site)
      : Snapshot<T>{read_value(address)}, element_(address), indexed_at_(site) {}
  Reference(const Reference&) = default;

  // Makes `condition ? floats[i] : 0` ambiguous. It would otherwise be an int: write 0.0f.
  // Clang would overlook a deleted constructor.
  template <class Narrower>
    requires(std::is_arithmetic_v<T> && std::is_arithmetic_v<Narrower> &&
             !std::is_same_v<std::common_type_t<T, Narrower>, Narrower>)
  Reference(Narrower /*value*/) {
    static_assert(sizeof(Narrower) == 0, "give both sides of ?: the element's type");
  }
  // NOLINTEND(google-explicit-constructor)

  // NOLINTBEGIN(misc-unconventional-assign-operator,bugprone-unhandled-self-assignment)
  T operator=(const T& value) const&& { return store_element(value, true); }
  T operator=(const Reference& other) const&& { return store_element(other.held_value(), true); }
  T& operator=(const T& value) & { return held_value() = value; }
  T& operator=(const Reference& other) & { return held_value() = other.held_value(); }
  // NOLINTEND(misc-unconventional-assign-operator,bugprone-unhandled-self-assignment)

#define SMALT_COMPOUND(op)                    \
  template <class Other>                      \
  T operator op(const Other& other) const&& { \
    T value = held_value();                   \
    value op other;                           \
    return store_element(value, false);       \
  }                                           \
  template <class Other>                      \
  T& operator op(const Other& other) & {      \
    held_value() op other;                    \
    return held_value();                      \
  }
  SMALT_COMPOUND(+=)
  SMALT_COMPOUND(-=)
  SMALT_COMPOUND(*=)
  SMALT_COMPOUND(/=)
  SMALT_COMPOUND(%=)
  SMALT_COMPOUND(&=)
  SMALT_COMPOUND(|=)
  SMALT_COMPOUND(^=)
  SMALT_COMPOUND(<<=)
  SMALT_COMPOUND(>>=)
#undef SMALT_COMPOUND

  T operator++() const&& { return store_element(held_value() + 1, false); }
  T operator--() const&& { return store_element(held_value() - 1, false); }
  T operator++(int) const&& { return store_element(held_value() + 1, false), held_value(); }
  T operator--(int) const&& { return store_element(held_value() - 1, false), held_value(); }
  T& operator++() & { return ++held_value(); }
  T& operator--() & { return --held_value(); }
  T operator++(int) & { return held_value()++; }
  T operator--(int) & { return held_value()--; }

 private:
  T& held_value() {
    if constexpr (std::is_class_v<T>) {
      return *this;
    } else {
      return this->value;
    }
  }
  T held_value() const { return *this; }

  T store_element(const T& value, bool overwrites) const {
    machine->store(element_, layout_of<T>, indexed_at_, overwrites);
    write_value(element_, value);
    return value;
  }

  T* element_;
  Site indexed_at_;
};

}  // namespace smalt::target

template <class T>
struct smalt::detail::Loaded<smalt::target::Reference<T>> {
  using type = T;
};
