// NVRTC, loaded at run time. It needs no GPU.
#pragma once

#include <memory>
#include <string>

#include "smalt/launch.hpp"

namespace smalt::cuda {

struct Compiled {
  std::string cubin;
  std::string log;  // With the assembler's report of registers and spills.
};

class Compiler {
 public:
  // Finds an NVRTC that knows the compute capability (90 for 9.0) and whose major version is at
  // most the driver's. Throws with the command that installs one.
  Compiler(int capability, int driver_major);

  // "13.0".
  const std::string& version() const { return version_; }
  // The name of the kernel's function in its cubin.
  static std::string entry_name(const KernelSource& kernel);

  // Throws with the compiler's messages.
  Compiled compile(const KernelSource& kernel) const;
  std::string compile_cached(const KernelSource& kernel) const;

 private:
  struct Nvrtc;

  std::shared_ptr<const Nvrtc> nvrtc_;
  std::string version_;
  std::string architecture_;
};

}  // namespace smalt::cuda
