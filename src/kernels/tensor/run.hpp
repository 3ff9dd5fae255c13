// Moving a run of elements between memory, where it has any type, and the type of a computation:
// float, double or i64. Only a computation in double touches float64, and one in i64 only integers.
#pragma once

#include "kernels/tensor/walk.hpp"

namespace smalt::tensor {

// Long enough on a CPU to hide the choice of function and types behind vectorised loops.
inline constexpr int kSerialRun = 256;
inline constexpr int kPortableRun = target::Member::kSerial ? kSerialRun : 1;

template <class T>
inline constexpr bool is_real = is_same<T, float> || is_same<T, double>;

// A short run is unrolled, so that it stays in registers.
template <int N, class Body>
SMALT_INLINE void for_lanes(int count, const Body& body) {
  if constexpr (N >= kSerialRun) {
    for (int i = 0; i < count; ++i) body(i);
  } else {
    SMALT_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) body(i);
    }
  }
}

// A set of DTypes. Code is generated only for its members, so a small one compiles quickly.
using DTypes = u32;
constexpr DTypes only(DType dtype) { return 1U << static_cast<int>(dtype); }

template <class T>
inline constexpr DTypes kStorable = is_same<T, double> ? ~0U
                                    : is_real<T>       ? ~only(DType::float64)
                                                       : ~(2 * only(DType::float64) - 1);

template <class S, DTypes Served, class Body>
SMALT_INLINE void offer(DType dtype, const Body& body) {
  if constexpr (Served != 0) {
    if ((only(dtype) & Served) != 0) body(S{});
  }
}

// Calls `body` with a value of the stored type. Stores do not mind the sign.
template <DTypes Possible, bool Signed, class Body>
SMALT_INLINE void with_element(DType dtype, const Body& body) {
  constexpr DTypes kSigned = Signed ? Possible : 0;
  constexpr DTypes kAsUnsigned = Possible & ~kSigned;
  offer<float, Possible & only(DType::float32)>(dtype, body);
  offer<double, Possible & only(DType::float64)>(dtype, body);
  offer<BFloat16, Possible & only(DType::bfloat16)>(dtype, body);
  offer<Half, Possible & only(DType::float16)>(dtype, body);
  offer<i64, kSigned & only(DType::int64)>(dtype, body);
  offer<i32, kSigned & only(DType::int32)>(dtype, body);
  offer<i16, kSigned & only(DType::int16)>(dtype, body);
  offer<i8, kSigned & only(DType::int8)>(dtype, body);
  offer<u64, (Possible & only(DType::uint64)) | (kAsUnsigned & only(DType::int64))>(dtype, body);
  offer<u32, (Possible & only(DType::uint32)) | (kAsUnsigned & only(DType::int32))>(dtype, body);
  offer<u16, (Possible & only(DType::uint16)) | (kAsUnsigned & only(DType::int16))>(dtype, body);
  offer<u8, (Possible & (only(DType::uint8) | only(DType::boolean))) |
                (kAsUnsigned & only(DType::int8))>(dtype, body);
}

template <class S, class T>
SMALT_INLINE S narrowed(T value) {
  if constexpr (is_same<S, Half> || is_same<S, BFloat16>) {
    return S(static_cast<float>(value));
  } else if constexpr (is_real<S> || !is_real<T>) {
    return static_cast<S>(value);
  } else if constexpr (target::Member::kSerial && sizeof(S) < sizeof(i32)) {
    return static_cast<S>(static_cast<i32>(value));  // Few CPUs' vectors convert to an i64.
  } else {
    return static_cast<S>(static_cast<i64>(value));
  }
}

template <class T>
SMALT_INLINE T constant_from(i64 bits) {
  if constexpr (is_same<T, float>) {
    return bit_cast<float>(static_cast<u32>(bits));
  } else if constexpr (is_real<T>) {
    return bit_cast<T>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

// Converts the first elements, and returns how many, by instructions that compilers do not use.
template <class From, class To>
SMALT_INLINE int convert_vectors(const From* /*from*/, To* /*to*/, int /*count*/) {
  return 0;
}
#if defined(__F16C__) && !defined(__CUDACC__) && !defined(__SYCL_DEVICE_ONLY__)
template <class From, class To>
  requires((is_same<From, Half> && is_same<To, float>) ||
           (is_same<From, float> && is_same<To, Half>))
SMALT_INLINE int convert_vectors(const From* from, To* to, int count) {
  using Halves __attribute__((vector_size(16), aligned(2), may_alias)) = short;
  using Floats __attribute__((vector_size(32), aligned(4), may_alias)) = float;
  int done = 0;
  for (; done + 8 <= count; done += 8) {
    if constexpr (is_same<To, float>) {
      asm("vcvtph2ps %1, %0"
          : "=x"(*reinterpret_cast<Floats*>(to + done))
          : "x"(*reinterpret_cast<const Halves*>(from + done)));
    } else {
      asm("vcvtps2ph $0, %1, %0"
          : "=x"(*reinterpret_cast<Halves*>(to + done))
          : "x"(*reinterpret_cast<const Floats*>(from + done)));
    }
  }
  return done;
}
#endif

template <DTypes Possible, class T, int N>
SMALT_INLINE void load_run(const Operand& operand, Format format, i64 at, int count, T (&to)[N]) {
  const i64 stride = operand.strides[0];
  if (format.source == Source::position) {
    return for_lanes<N>(count, [&](int i) { to[i] = static_cast<T>(at + i * stride); });
  }
  T repeated = constant_from<T>(operand.start);
  if (format.source == Source::memory) {
    with_element<Possible, true>(format.dtype, [&]<class S>(S) {
      const View<const S> from(static_cast<const S*>(operand.data), operand.extent);
      if (N == 1 || format.access == Access::repeated) {
        repeated = static_cast<T>(from[at]);
      } else if (format.access == Access::strided) {
        for_lanes<N>(count, [&](int i) { to[i] = static_cast<T>(from[at + i * stride]); });
      } else if constexpr (N >= kSerialRun) {
        for (int i = convert_vectors(from.data() + at, to, count); i < count; ++i) {
          to[i] = static_cast<T>(from[at + i]);
        }
      } else {
        for_lanes<N>(count, [&](int i) { to[i] = static_cast<T>(from[at + i]); });
      }
    });
    if (N > 1 && format.access != Access::repeated) return;
  }
  for_lanes<N>(count, [&](int i) { to[i] = repeated; });
}

// May change `from`.
template <DTypes Possible, class T, int N>
SMALT_INLINE void store_run(const Operand& operand, Format format, i64 at, int count,
                            T (&from)[N]) {
  const i64 stride = operand.strides[0];
  if (format.dtype == DType::boolean) for_lanes<N>(count, [&](int i) { from[i] = from[i] != 0; });
  with_element<Possible, false>(format.dtype, [&]<class S>(S) {
    const View<S> to(static_cast<S*>(operand.data), operand.extent);
    if (N == 1 || format.access == Access::strided || format.access == Access::repeated) {
      for_lanes<N>(count, [&](int i) { to[at + i * stride] = narrowed<S>(from[i]); });
    } else if constexpr (N >= kSerialRun) {
      for (int i = convert_vectors(from, to.data() + at, count); i < count; ++i) {
        to[at + i] = narrowed<S>(from[i]);
      }
    } else {
      for_lanes<N>(count, [&](int i) { to[at + i] = narrowed<S>(from[i]); });
    }
  });
}

// Calls body(element, offset) for a run that is a stack of rows of `length`.
template <class Body>
SMALT_INLINE void for_rows(const Operand& operand, i64 at, i64 length, i64 count,
                           const Body& body) {
  const i64 stride = operand.strides[0];
  const i64 pitch = operand.strides[1];
  for (i64 first = 0; first < count; first += length, at += pitch) {
    if (stride == 0) {
      for (i64 i = 0; i < length; ++i) body(first + i, at);
    } else {
      for (i64 i = 0; i < length; ++i) body(first + i, at + i * stride);
    }
  }
}

// These two are load_run and store_run for such a stack.
template <DTypes Possible, class T>
SMALT_SHARED_ON_A_CPU void load_rows(const Operand& operand, Format format, i64 at, i64 length,
                                     i64 count, T* __restrict to) {
  // Copies of a row that repeats double at each step.
  const i64 loaded = operand.strides[1] == 0 ? length : count;
  if (format.source == Source::position) {
    for_rows(operand, at, length, loaded,
             [=](i64 i, i64 place) SMALT_LOOP_BODY { to[i] = static_cast<T>(place); });
  } else {
    with_element<Possible, true>(format.dtype, [&]<class S>(S) {
      const View<const S> from(static_cast<const S*>(operand.data), operand.extent);
      for_rows(operand, at, length, loaded,
               [=](i64 i, i64 place) SMALT_LOOP_BODY { to[i] = static_cast<T>(from[place]); });
    });
  }
  for (i64 done = loaded; done < count; done *= 2) {
    __builtin_memcpy(to + done, to, min(done, count - done) * sizeof(T));
  }
}

template <DTypes Possible, class T>
SMALT_SHARED_ON_A_CPU void store_rows(const Operand& operand, Format format, i64 at, i64 length,
                                      i64 count, T* __restrict from) {
  for (i64 i = 0; i < count && format.dtype == DType::boolean; ++i) from[i] = from[i] != 0;
  with_element<Possible, false>(format.dtype, [&]<class S>(S) {
    const View<S> to(static_cast<S*>(operand.data), operand.extent);
    for_rows(operand, at, length, count,
             [=](i64 i, i64 place) SMALT_LOOP_BODY { to[place] = narrowed<S>(from[i]); });
  });
}

}  // namespace smalt::tensor
