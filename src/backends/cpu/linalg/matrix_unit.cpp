#include "backends/cpu/linalg/matrix_unit.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "smalt/error.hpp"

namespace smalt::cpu {
namespace {

#ifdef __AVX512F__
// Tiles add 8 KiB to a signal's frame. So Linux wants to be asked, refuses if a thread has a
// signal stack too small for that, and afterwards refuses to set such a stack. The answer holds for
// every thread, and for forked children. A process that multiplies nothing here never asks.
bool may_use_amx() {
  constexpr int kArchReqXcompPerm = 0x1023;
  constexpr int kXfeatureXtiledata = 18;
  static const int refusal =
      syscall(SYS_arch_prctl, kArchReqXcompPerm, kXfeatureXtiledata) == 0 ? 0 : errno;
  static std::atomic<bool> warned = false;
  if (refusal != 0 && !warned.exchange(true)) {
    warn(
        concat("Linux refused the use of AMX (",
               refusal == ENOSPC ? "a thread's sigaltstack is too small for it"
                                 : std::generic_category().message(refusal),
               "), so matrix products will be slower; SMALT_CPU_ISA=avx512bf16 ends this warning"));
  }
  return refusal == 0;
}
#endif

}  // namespace

MatrixUnit matrix_unit(const DeviceInfo& device) {
  using enum MatrixUnit;
#ifdef __AVX512F__
  if (device.architecture == "amx") return may_use_amx() ? tiles : dot_products;
  return device.architecture == "avx512bf16" ? dot_products : vectors;
#else
  return device.architecture.ends_with("plain-tiles") ? tiles : vectors;
#endif
}

}  // namespace smalt::cpu
