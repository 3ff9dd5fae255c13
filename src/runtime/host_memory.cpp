#include "runtime/host_memory.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace smalt::detail {
namespace {

// From a file whose lines start with a key and a number.
std::optional<i64> read_field(const char* path, std::string_view wanted) {
  std::ifstream file(path);
  std::string key;
  for (i64 value = 0; file >> key >> value; file.ignore(64, '\n')) {
    if (key == wanted) return value;
  }
  return std::nullopt;
}

}  // namespace

i64 available_host_memory() {
  i64 available = std::numeric_limits<i64>::max();
  if (const auto free = read_field("/proc/meminfo", "MemAvailable:")) {
    available = (*free + read_field("/proc/meminfo", "SwapFree:").value_or(0)) << 10;
  }
  if (i64 limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    available =
        std::min(available, limit - read_field("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  }
  return available;
}

}  // namespace smalt::detail
