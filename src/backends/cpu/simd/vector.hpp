// Vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#include <cstring>

#include "smalt/kernel/types.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// Before a short loop that should become vectors. GCC would unroll it first, and then fail to.
#define SMALT_VECTOR_LOOP _Pragma("GCC unroll 1")

namespace smalt::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = 16;
#endif

template <class T>
using Vector __attribute__((vector_size(kVectorBytes))) = T;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
SMALT_INLINE Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
SMALT_INLINE void store(T* to, Vector<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class T>
SMALT_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};  // Unlike a sum with zero, this keeps -0 and so costs nothing.
}

SMALT_INLINE Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

SMALT_INLINE Vector<double> multiply_add(Vector<double> a, Vector<double> b, Vector<double> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

SMALT_INLINE Vector<double> truncate(Vector<double> values) {
  SMALT_UNROLL
  for (int lane = 0; lane < kLanes<double>; ++lane) values[lane] = __builtin_trunc(values[lane]);
  return values;
}

// Takes each lane as two 16-bit integers, and adds their two products.
SMALT_INLINE Vector<i32> multiply_halves(Vector<i32> a, Vector<i32> b) {
#if defined(__AVX512F__)
  return bit_cast<Vector<i32>>(_mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return bit_cast<Vector<i32>>(_mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
#elif defined(__x86_64__)
  return bit_cast<Vector<i32>>(_mm_madd_epi16(bit_cast<__m128i>(a), bit_cast<__m128i>(b)));
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

inline bool multiplies_halves_quickly() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__x86_64__)
  return true;
#else
  return false;
#endif
}

// Only where multiplies_halves_quickly().
SMALT_INLINE Vector<i32> add_products_of_halves(Vector<i32> sum, Vector<i32> a, Vector<i32> b) {
#ifdef __AVX512F__
  // A compiler that was told of this instruction might use it where the processor lacks it.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + multiply_halves(a, b);
#endif
}

}  // namespace smalt::cpu
