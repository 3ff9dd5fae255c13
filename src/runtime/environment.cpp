#include "smalt/backend/environment.hpp"

#include <dlfcn.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <mutex>

#include "smalt/error.hpp"

namespace smalt::backend {
namespace {

struct PackageDirectories {
  std::mutex mutex;
  std::vector<std::filesystem::path> paths;
};

PackageDirectories& known_packages() {
  static PackageDirectories directories;
  return directories;
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool environment_flag(const char* name) {
  const auto value = environment(name);
  return value && std::ranges::none_of(std::array{"0", "false", "no", "off"}, [&](const char* no) {
           return strcasecmp(value->c_str(), no) == 0;
         });
}

std::optional<long> environment_integer(const char* name, long lowest, long highest) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  long value = 0;
  const char* end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, value);
  if (error != std::errc{} || stop != end || value < lowest || value > highest) {
    throw std::invalid_argument(concat(name, " is '", *text, "'; set it to a whole number from ",
                                       lowest, " to ", highest, ", or unset it"));
  }
  return value;
}

std::filesystem::path module_directory() {
  static const std::filesystem::path directory = [] {
    Dl_info library{};
    if (dladdr(reinterpret_cast<void*>(&known_packages), &library) == 0) {
      throw std::runtime_error("cannot find where the Smalt library is installed");
    }
    return std::filesystem::weakly_canonical(library.dli_fname).parent_path() / "smalt";
  }();
  return directory;
}

void add_package_directory(const std::filesystem::path& directory) {
  const std::scoped_lock lock(known_packages().mutex);
  known_packages().paths.push_back(directory);
}

std::vector<std::filesystem::path> package_directories() {
  const std::scoped_lock lock(known_packages().mutex);
  return known_packages().paths;
}

Library::Library(const std::filesystem::path& path)
    : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw std::runtime_error(dlerror());
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw std::runtime_error(concat(path_, " has no function ", name));
  return address;
}

}  // namespace smalt::backend
