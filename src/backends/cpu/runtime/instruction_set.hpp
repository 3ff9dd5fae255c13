// Choosing among the builds of the CPU's kernels.
#pragma once

#include <string_view>

namespace smalt::cpu {

struct InstructionSet {
  std::string_view name;
  std::string_view library;  // The build that serves it: smalt_cpu_LIBRARY.so.
  bool supported;
};

// The widest that this processor has, or the one that SMALT_CPU_ISA names.
InstructionSet select_instruction_set();

}  // namespace smalt::cpu
