// Moving a run of elements between memory, where it has any type, and the type of a computation:
// float, double or i64. Only a computation in double touches float64, and one in i64 only integers.
#pragma once

#include "kernels/tensor/walk.hpp"

namespace smalt::tensor {

// Long enough on a CPU to hide the choice of function and types behind vectorised loops.
inline constexpr int kSerialRun = 256;
inline constexpr int kPortableRun = target::Member::kSerial ? kSerialRun : 1;

template <class T>
inline constexpr bool is_real = !is_same<T, i64>;

// A short run is unrolled, so that it stays in registers.
template <int N, class Body>
SMALT_INLINE void for_lanes(int count, const Body& body) {
  if constexpr (N == kSerialRun) {
    for (int i = 0; i < count; ++i) body(i);
  } else {
    SMALT_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) body(i);
    }
  }
}

template <class S, int N>
struct alignas(sizeof(S) * N) Pack {
  S element[N];
};

template <class P>
SMALT_INLINE void store_pack(View<P> to, const P& pack) {
#ifdef __CUDACC__  // NVRTC would split an assignment into narrower stores.
  if constexpr (sizeof(P) == 16)
    return __stwb(reinterpret_cast<uint4*>(to.data()), bit_cast<uint4>(pack));
  if constexpr (sizeof(P) == 8)
    return __stwb(reinterpret_cast<uint2*>(to.data()), bit_cast<uint2>(pack));
#endif
  to[0] = pack;
}

// Calls `body` with a value of the stored type. Stores do not mind the sign.
template <class T, bool Signed, class Body>
SMALT_INLINE void with_element(DType dtype, const Body& body) {
  if constexpr (is_same<T, double>) {
    if (dtype == DType::float64) return body(double{});
  }
  if constexpr (is_real<T>) {
    if (dtype == DType::float32) return body(float{});
    if (dtype == DType::bfloat16) return body(BFloat16{});
    if (dtype == DType::float16) return body(Half{});
  }
  if constexpr (Signed) {
    if (dtype == DType::int64) return body(i64{});
    if (dtype == DType::int32) return body(i32{});
    if (dtype == DType::int16) return body(i16{});
    if (dtype == DType::int8) return body(i8{});
  }
  switch (size_of(dtype)) {
    case 1: return body(u8{});
    case 2: return body(u16{});
    case 4: return body(u32{});
    default: return body(u64{});
  }
}

template <class S, class T>
SMALT_INLINE S narrowed(T value) {
  if constexpr (is_same<S, Half> || is_same<S, BFloat16>) {
    return S(static_cast<float>(value));
  } else if constexpr (is_same<S, float> || is_same<S, double>) {
    return static_cast<S>(value);
  } else {
    return static_cast<S>(static_cast<i64>(value));
  }
}

template <class T>
SMALT_INLINE T constant_from(i64 bits) {
  if constexpr (is_same<T, float>) {
    return bit_cast<float>(static_cast<u32>(bits));
  } else {
    return bit_cast<T>(bits);
  }
}

template <class T, int N>
SMALT_INLINE void load_run(const Operand& operand, Format format, i64 at, int count, T (&to)[N]) {
  const i64 stride = operand.strides[0];
  if (format.source == Source::position) {
    return for_lanes<N>(count, [&](int i) { to[i] = static_cast<T>(at + i * stride); });
  }
  T repeated = constant_from<T>(operand.start);
  if (format.source == Source::memory) {
    with_element<T, true>(format.dtype, [&]<class S>(S) {
      const View<const S> from(static_cast<const S*>(operand.data), operand.extent);
      if (N == 1 || format.access == Access::repeated) {
        repeated = static_cast<T>(from[at]);
      } else if (format.access == Access::strided) {
        for_lanes<N>(count, [&](int i) { to[i] = static_cast<T>(from[at + i * stride]); });
      } else if (N == kSerialRun || format.access == Access::adjacent) {
        for_lanes<N>(count, [&](int i) { to[i] = static_cast<T>(from[at + i]); });
      } else if constexpr (N < kSerialRun) {
        const Pack<S, N> pack = from.slice(at, N).template as<const Pack<S, N>>()[0];
        for_lanes<N>(N, [&](int i) { to[i] = static_cast<T>(pack.element[i]); });
      }
    });
    if (N > 1 && format.access != Access::repeated) return;
  }
  for_lanes<N>(count, [&](int i) { to[i] = repeated; });
}

// May change `from`.
template <class T, int N>
SMALT_INLINE void store_run(const Operand& operand, Format format, i64 at, int count,
                            T (&from)[N]) {
  const i64 stride = operand.strides[0];
  if (format.dtype == DType::boolean) for_lanes<N>(count, [&](int i) { from[i] = from[i] != 0; });
  with_element<T, false>(format.dtype, [&]<class S>(S) {
    const View<S> to(static_cast<S*>(operand.data), operand.extent);
    if (N == 1 || format.access == Access::strided || format.access == Access::repeated) {
      for_lanes<N>(count, [&](int i) { to[at + i * stride] = narrowed<S>(from[i]); });
    } else if (N == kSerialRun || format.access == Access::adjacent) {
      for_lanes<N>(count, [&](int i) { to[at + i] = narrowed<S>(from[i]); });
    } else if constexpr (N > 1 && N < kSerialRun) {
      Pack<S, N> pack;
      for_lanes<N>(N, [&](int i) { pack.element[i] = narrowed<S>(from[i]); });
      store_pack(to.slice(at, N).template as<Pack<S, N>>(), pack);
    }
  });
}

}  // namespace smalt::tensor
