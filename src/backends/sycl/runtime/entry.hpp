// How SYCL enters a kernel, whether it was compiled with the library or at run time.
#pragma once

#include "smalt/kernel/group.hpp"

namespace smalt::intel {

// Every Intel GPU has this sub-group size. Fixing it fixes the order of the collectives' sums.
template <class Kernel>
inline constexpr int kSubGroupSizeOf = 16;
template <class Kernel>
  requires requires { Kernel::kSubGroupSize; }
inline constexpr int kSubGroupSizeOf<Kernel> = Kernel::kSubGroupSize;

struct alignas(Group::kScratchAlignment) ScratchUnit {
  u8 bytes[Group::kScratchAlignment];
};

// SYCL has one table of kernel names for the process, so `Edition` tells apart users' structs of
// the same name.
template <class Kernel, u64 Edition>
struct Run {
  Kernel kernel;
  sycl::local_accessor<ScratchUnit> local;
  i64 scratch_bytes;

  // Left to itself, DPC++ keeps a large body out of line, and such a kernel crashes on AMX.
  [[sycl::reqd_sub_group_size(kSubGroupSizeOf<Kernel>), gnu::always_inline]] void operator()(
      [[maybe_unused]] sycl::nd_item<1> item) const {
    // DPC++ would compile and optimise a copy for the host too, which nothing calls.
#ifdef __SYCL_DEVICE_ONLY__
    Group group({item, kSubGroupSizeOf<Kernel>, local[0].bytes, scratch_bytes});
    kernel(group);
#endif
  }
};

using Entry = void (*)(sycl::handler& handler, const void* arguments,
                       const sycl::nd_range<1>& range, i64 scratch_bytes);

template <u64 Edition = 0>
struct Entries {
  template <class Kernel>
  static void of(sycl::handler& handler, const void* arguments, const sycl::nd_range<1>& range,
                 i64 scratch_bytes) {
    // Intel's GPUs take 2048 bytes of arguments, and Run needs the rest.
    static_assert(sizeof(Kernel) <= 2000,
                  "on SYCL a kernel's members have 2000 bytes in all; pass long lists as arrays");
    const sycl::range<1> units(
        ceil_div(target::Member::kCollectiveBytes + scratch_bytes, Group::kScratchAlignment));
    handler.parallel_for(
        range, Run<Kernel, Edition>{
                   *static_cast<const Kernel*>(arguments), {units, handler}, scratch_bytes});
  }
};

}  // namespace smalt::intel
