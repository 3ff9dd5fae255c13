// The CUDA target: a group is a block whose size is a multiple of the warp's.
#pragma once

#include "smalt/kernel/target/cuda_rows.hpp"
#include "smalt/kernel/target/unchecked.hpp"

namespace smalt::target {

namespace math {
using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::cbrt, ::ceil, ::copysign, ::cos,
    ::cosh, ::erf, ::erfc, ::exp, ::exp2, ::expm1, ::fabs, ::floor, ::fma, ::fmod, ::hypot,
    ::lgamma, ::log, ::log10, ::log1p, ::log2, ::nextafter, ::pow, ::rint, ::round, ::sin, ::sinh,
    ::sqrt, ::tan, ::tanh, ::trunc;
}  // namespace math

extern __shared__ __align__(1024) u8 shared_memory[];

// Programmatic dependent launch (PDL): from Hopper on, a kernel is launched while the one before it
// still runs, and waits here. Loads that assume constant memory, such as __ldg, could be moved
// before it.
inline void wait_for_grid_dependency() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks start. Otherwise they start when this kernel's have ended.
inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Kernel>
inline void begin(const Kernel& /*kernel*/) {
  if constexpr (!requires { typename Kernel::DefersGridDependency; }) wait_for_grid_dependency();
}

class Member {
 public:
  static constexpr bool kSerial = false;
  template <class T, int Count>
  using Rows = WarpRows<T, Count>;

  static int rank() { return threadIdx.x; }
  static int size() { return blockDim.x; }
  static i64 group() { return blockIdx.x; }
  static i64 groups() { return gridDim.x; }

  static i64 scratchpad_bytes() {
    u32 bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return bytes;
  }
  static u8* scratchpad(i64 offset, i64 /*bytes*/, Site /*site*/) { return shared_memory + offset; }

  static void barrier(Site /*site*/) { __syncthreads(); }
  static bool team_any(bool condition, Site /*site*/) { return __any_sync(~0U, condition) != 0; }

  template <class T, class Combine>
  static T reduce(T value, Combine combine, Site /*site*/) {
    for (int distance = 1; distance < kWarp; distance *= 2) {
      value = combine(value, from_lane(value, lane() + distance));
    }
    const T* of_warp = share_between_warps(value, 0);
    T total = of_warp[0];
    for (int other = 1; other < size() / kWarp; ++other) total = combine(total, of_warp[other]);
    __syncthreads();
    return total;
  }

  template <class T>
  static T exclusive_sum(T value, Site /*site*/) {
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const T lower = from_lane(value, lane() - distance);
      if (lane() >= distance) value += lower;
    }
    const T* of_warp = share_between_warps(value, kWarp - 1);
    T before{};
    for (int other = 0; other < rank() / kWarp; ++other) before += of_warp[other];
    __syncthreads();
    const T previous = from_lane(value, lane() - 1);
    return lane() == 0 ? before : before + previous;
  }

  template <class T>
  static T atomic_add(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    if constexpr (is_same<T, i64>) {  // Two's complement: CUDA has only the unsigned form.
      return atomicAdd(reinterpret_cast<unsigned long long*>(data + index), value);
    } else {
      return atomicAdd(native(data + index), value);
    }
  }

  template <class T>
  static T atomic_compare_exchange(T* data, i64 /*size*/, i64 index, T expected, T desired,
                                   Site /*site*/) {
    if constexpr (sizeof(T) == 8) {
      return atomicCAS(reinterpret_cast<unsigned long long*>(data + index), expected, desired);
    } else {
      return atomicCAS(data + index, expected, desired);
    }
  }

  template <class T>
  static T atomic_max(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return atomicMax(native(data + index), value);
  }

  template <class T>
  static T atomic_min(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return atomicMin(native(data + index), value);
  }

 private:
  static constexpr int kWarp = 32;

  static int lane() { return rank() % kWarp; }

  template <class T>
  static T* native(T* address) {
    return address;
  }
  static long long* native(i64* address) { return reinterpret_cast<long long*>(address); }
  static unsigned long long* native(u64* address) {
    return reinterpret_cast<unsigned long long*>(address);
  }

  // `source` wraps around the warp.
  template <class T>
  static T from_lane(T value, int source) {
    u32 words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof(T));
    for (u32& word : words) word = __shfl_sync(~0U, word, source & (kWarp - 1));
    memcpy(&value, words, sizeof(T));
    return value;
  }

  // One array serves every type, so that collectives take a fixed 1 KiB of shared memory.
  static void* warp_slots() {
    __shared__ __align__(16) u8 slots[kWarp * 32];
    return slots;
  }

  template <class T>
  static const T* share_between_warps(T value, int owner_lane) {
    T* slots = static_cast<T*>(warp_slots());
    if (lane() == owner_lane) slots[rank() / kWarp] = value;
    __syncthreads();
    return slots;
  }
};

}  // namespace smalt::target
