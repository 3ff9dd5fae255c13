// Compiling a kernel at run time into a shared library, with a compiler found on this machine.
#pragma once

#include <string>
#include <vector>

#include "smalt/backend/environment.hpp"
#include "smalt/launch.hpp"

namespace smalt::backend {

struct HostBuild {
  std::string device;                // For errors.
  std::vector<std::string> command;  // The compiler; if empty, CXX or else the system's own.
  std::vector<std::string> flags;    // After those that every kernel is compiled with.
  std::string target_header;         // An embedded header; if empty, the serial target.
  std::string entry;                 // Follows the kernel's source, and exports what is wanted.
};

// `command`, or if that is empty CXX or else the system's own compiler, with its program's full
// path. Throws std::runtime_error, whose message starts with `need`, if there is none.
SMALT_API std::vector<std::string> find_compiler(std::vector<std::string> command,
                                                 std::string_view need);

// A path by which the loader can open a library that is in memory.
SMALT_API std::filesystem::path image_path(std::string_view image);

// Whether the kernel's text and the embedded headers might not be all that its compiler reads.
SMALT_API bool may_read_other_files(const KernelSource& kernel);

// Compiles `kernel.source` against the embedded headers, unless the cache holds the result, and
// loads it. Throws std::runtime_error with the compiler's messages.
SMALT_API Library build_library(const KernelSource& kernel, const HostBuild& build);

// For a back end whose embedded `header` defines a function template `runner`: the address of
// runner<the kernel's type>. Supplies `build.entry`.
SMALT_API void* build_entry(const KernelSource& kernel, HostBuild build, std::string_view header,
                            std::string_view runner);

}  // namespace smalt::backend
