#include "backends/cpu/runtime/instruction_set.hpp"

#include <vector>

#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"

namespace smalt::cpu {
namespace {

std::vector<InstructionSet> widest_first() {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return {{"avx512bf16", "avx512", avx512 && __builtin_cpu_supports("avx512bf16")},
          {"avx512", "avx512", avx512},
          {"avx2", "avx2", avx2},
          {"generic", "generic", true}};
#else
  return {{"generic", "generic", true}};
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
