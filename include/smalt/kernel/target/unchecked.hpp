// Memory access on real hardware, where views cost nothing.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt::target {

struct Site {
  static constexpr Site here() { return {}; }
};

template <class T>
SMALT_INLINE T& element(T* data, i64 /*size*/, i64 index, Site /*site*/) {
  return data[index];
}

template <class T>
constexpr void check_slice(T* /*data*/, i64 /*size*/, i64 /*first*/, i64 /*count*/, Site /*site*/) {
}

SMALT_INLINE void check_axes(const void* /*data*/, const i64* /*sizes*/, int /*rank*/,
                             const i64* /*index*/, int /*count*/, Site /*site*/) {}

}  // namespace smalt::target
