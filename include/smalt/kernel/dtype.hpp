// Element types known at run time.
#pragma once

#include "smalt/kernel/half.hpp"

namespace smalt {

enum class DType : u8 {
  float16,
  bfloat16,
  float32,
  float64,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
};

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::float64:
    case DType::int64:
    case DType::uint64: return 8;
    case DType::float32:
    case DType::int32:
    case DType::uint32: return 4;
    case DType::float16:
    case DType::bfloat16:
    case DType::int16:
    case DType::uint16: return 2;
    default: return 1;
  }
}

template <class T>
inline constexpr DType dtype_of = dtype_of<Plain<T>>;
#define SMALT_DTYPE(T, name) \
  template <>                \
  inline constexpr DType dtype_of<T> = DType::name;
SMALT_DTYPE(Half, float16)
SMALT_DTYPE(BFloat16, bfloat16)
SMALT_DTYPE(float, float32)
SMALT_DTYPE(double, float64)
SMALT_DTYPE(i8, int8)
SMALT_DTYPE(i16, int16)
SMALT_DTYPE(i32, int32)
SMALT_DTYPE(i64, int64)
SMALT_DTYPE(u8, uint8)
SMALT_DTYPE(u16, uint16)
SMALT_DTYPE(u32, uint32)
SMALT_DTYPE(u64, uint64)
SMALT_DTYPE(bool, boolean)
#undef SMALT_DTYPE

// Calls `body` with a value of the type that `dtype` names: Half, BFloat16 or float.
template <class Body>
SMALT_INLINE decltype(auto) with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::float16) return body(Half{});
  if (dtype == DType::bfloat16) return body(BFloat16{});
  return body(float{});
}

// `value` as float16, bfloat16 or float32 would hold it.
SMALT_INLINE float round_to(DType dtype, float value) {
  if (dtype == DType::float16) return Half(value);
  return dtype == DType::bfloat16 ? static_cast<float>(BFloat16(value)) : value;
}

}  // namespace smalt
