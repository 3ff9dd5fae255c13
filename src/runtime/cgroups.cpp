#include "runtime/cgroups.hpp"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <limits>
#include <sstream>
#include <string>

namespace smalt::detail {
namespace {

namespace fs = std::filesystem;
using Folders = std::vector<fs::path>;

std::ifstream open_text(const fs::path& path) {
  std::ifstream file;
  file.imbue(std::locale::classic());
  file.open(path);
  return file;
}

// Absent for "max" and -1, which mean no limit.
std::optional<i64> read_limit(const fs::path& path, int position = 0) {
  std::ifstream file = open_text(path);
  i64 value = 0;
  for (int index = 0; index <= position; ++index) file >> value;
  return file && value > 0 ? std::optional(value) : std::nullopt;
}

bool lists(const std::string& commas, const std::string& name) {
  return ("," + commas + ",").find("," + name + ",") != std::string::npos;
}

// The folders from the mount point down to `group`. Version 2's controller is the empty name.
Folders folders_of(const fs::path& root, const std::string& controller, const fs::path& group) {
  std::ifstream mounts = open_text(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE SUPER_OPTIONS
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 4) continue;
    if (controller.empty() ? dash[1] != "cgroup2"
                           : dash[1] != "cgroup" || !lists(dash[3], controller)) {
      continue;
    }
    // A container may see only its own part of the hierarchy, mounted under the host's name.
    const fs::path below = group.lexically_relative(fields[3]);
    if (below.empty() || *below.begin() == "..") continue;
    Folders folders{root / fs::path(fields[4]).relative_path()};
    for (const fs::path& name : below) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
    return folders;
  }
  return {};
}

template <class Limit>
std::optional<i64> tightest(const Folders& folders, const Limit& limit_of) {
  std::optional<i64> least;
  for (const fs::path& folder : folders) {
    const std::optional<i64> limit = limit_of(folder);
    if (limit && (!least || *limit < *least)) least = limit;
  }
  return least;
}

std::optional<i64> memory_limit(const fs::path& folder) {
  const auto limit = read_limit(folder / "memory.max");
  return limit ? limit : read_limit(folder / "memory.limit_in_bytes");
}

}  // namespace

std::optional<i64> read_field(const fs::path& path, std::string_view key) {
  std::ifstream file = open_text(path);
  std::string name;
  for (i64 value = 0; file >> name >> value;
       file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (name == key) return value;
  }
  return std::nullopt;
}

Cgroups::Cgroups(const fs::path& root) {
  std::ifstream groups = open_text(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string group;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, group)) {
    for (const auto& [name, folders] : {std::pair("cpu", &cpu_), std::pair("memory", &memory_)}) {
      if (!controllers.empty() && !lists(controllers, name)) continue;
      std::ranges::copy(folders_of(root, controllers.empty() ? "" : name, group),
                        std::back_inserter(*folders));
    }
  }
}

std::optional<i64> Cgroups::processors() const {
  return tightest(cpu_, [](const fs::path& folder) -> std::optional<i64> {
    auto quota = read_limit(folder / "cpu.max");
    auto period = read_limit(folder / "cpu.max", 1);
    if (!quota) {
      quota = read_limit(folder / "cpu.cfs_quota_us");
      period = read_limit(folder / "cpu.cfs_period_us");
    }
    if (!quota || !period) return std::nullopt;
    return ceil_div(*quota, *period);
  });
}

std::optional<i64> Cgroups::memory() const { return tightest(memory_, memory_limit); }

std::optional<i64> Cgroups::available_memory() const {
  return tightest(memory_, [](const fs::path& folder) -> std::optional<i64> {
    const std::optional<i64> limit = memory_limit(folder);
    if (!limit) return std::nullopt;
    // Version 1's totals include the groups below, as version 2's plain counts do.
    const auto used = [&](const char* version1, const char* version2) {
      const auto total = read_field(folder / "memory.stat", version1);
      return total ? *total : read_field(folder / "memory.stat", version2).value_or(0);
    };
    return std::max<i64>(*limit - used("total_rss", "anon") - used("total_shmem", "shmem"), 0);
  });
}

}  // namespace smalt::detail
