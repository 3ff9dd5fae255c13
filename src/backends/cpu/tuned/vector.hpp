// Vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#include <cstring>

#include "smalt/kernel/types.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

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

}  // namespace smalt::cpu
