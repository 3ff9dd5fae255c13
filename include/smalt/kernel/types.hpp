// Scalar types and the few type utilities that kernels need. NVRTC has no standard library.
#pragma once

#define SMALT_INLINE inline __attribute__((always_inline))

#if defined(__CUDACC__) || defined(__clang__)
#define SMALT_UNROLL _Pragma("unroll")
#else
#define SMALT_UNROLL _Pragma("GCC unroll 16")
#endif

// For a loop that a GPU's compiler would spend longer unrolling than a program would ever save.
#if defined(__CUDACC__) || defined(__SYCL_DEVICE_ONLY__)
#define SMALT_ROLLED _Pragma("unroll 1")
#else
#define SMALT_ROLLED
#endif

namespace smalt {

// The same types as <cstdint>'s on every LP64 platform.
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long;
using u64 = unsigned long;
static_assert(sizeof(i64) == 8, "Smalt needs an LP64 platform");

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

namespace detail {
template <class T>
struct Unqualified {
  using type = T;
};
template <class T>
struct Unqualified<const T> {
  using type = T;
};
template <class T>
struct Loaded {
  using type = T;
};
}  // namespace detail

// The type of the value in a T that was deduced from `view[i]`, which on the emulator is a proxy.
template <class T>
using ValueOf = typename detail::Loaded<T>::type;

// T without const. As a parameter's type it also stops deduction, so that arguments convert.
template <class T>
using Plain = typename detail::Unqualified<T>::type;

template <class To, class From>
SMALT_INLINE To bit_cast(const From& source) {
  const ValueOf<From>& from = source;
  static_assert(sizeof(To) == sizeof(from));
#ifdef __CUDACC__
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

template <class T>
constexpr ValueOf<T> ceil_div(T value, ValueOf<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr ValueOf<T> round_up(T value, ValueOf<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace smalt
