// Environment variables and shared libraries.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "smalt/export.hpp"

namespace smalt::backend {

// Empty if the variable is unset or blank.
SMALT_API std::optional<std::string> environment(const char* name);
// False if unset, or 0, false, no or off.
SMALT_API bool environment_flag(const char* name);
// Throws unless the variable is unset or a whole number within the bounds.
SMALT_API std::optional<long> environment_integer(const char* name, long lowest, long highest);

// The folder of the back-end modules that came with the library.
SMALT_API std::filesystem::path module_directory();

// Folders where vendors' libraries may be installed as Python packages; the front end adds them.
SMALT_API void add_package_directory(const std::filesystem::path& directory);
SMALT_API std::vector<std::filesystem::path> package_directories();

// A shared library, which stays loaded for the rest of the process.
class SMALT_API Library {
 public:
  // Throws std::runtime_error with the loader's message.
  explicit Library(const std::filesystem::path& path);

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string path_;
  void* handle_;
};

}  // namespace smalt::backend
