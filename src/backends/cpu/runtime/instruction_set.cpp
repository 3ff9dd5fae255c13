#include "backends/cpu/runtime/instruction_set.hpp"

#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt::cpu {
namespace {

#ifdef __x86_64__
// Whether the processor has bfloat16 tiles, and Linux saves them. Older compilers have no name
// for either. Permission to use them is asked for later, by matrix_unit().
bool has_amx() {
  constexpr u32 kAmxBf16AndTile = 1U << 22 | 1U << 24;
  constexpr u32 kTileConfigAndData = 1U << 17 | 1U << 18;
  u32 eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  if ((edx & kAmxBf16AndTile) != kAmxBf16AndTile) return false;
  asm("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return (eax & kTileConfigAndData) == kTileConfigAndData;
}
#endif

// The last two are for tests, and are never the default: they run the AMX kernels without AMX.
std::vector<InstructionSet> widest_first() {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
  return {{"amx", "avx512", bf16 && has_amx()},
          {"avx512bf16", "avx512", bf16},
          {"avx512", "avx512", avx512},
          {"avx2", "avx2", avx2},
          {"generic", "generic", true},
          {"plain-tiles", avx2 ? "avx2" : "generic", true},
          {"generic-plain-tiles", "generic", true}};
#else
  return {{"generic", "generic", true},
          {"plain-tiles", "generic", true},
          {"generic-plain-tiles", "generic", true}};
#endif
}

}  // namespace

InstructionSet select_instruction_set() {
  const auto wanted = backend::environment("SMALT_CPU_ISA");
  std::string choices;
  for (const InstructionSet& set : widest_first()) {
    if (!set.supported) continue;
    if (!wanted || *wanted == set.name) return set;
    choices += concat(choices.empty() ? "" : ", ", set.name);
  }
  throw std::invalid_argument(concat("SMALT_CPU_ISA is '", wanted.value_or(""),
                                     "'; on this processor choose from ", choices));
}

}  // namespace smalt::cpu
