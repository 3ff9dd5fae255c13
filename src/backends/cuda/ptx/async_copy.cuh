// cp.async, from Ampere on: copies from global to shared memory that pass through no register.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt::cuda {

// Copies `bytes`, and zeros up to 16.
SMALT_INLINE void copy_piece(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

SMALT_INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace smalt::cuda
