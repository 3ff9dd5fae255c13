// The limits of Linux's control groups, versions 1 and 2, as containers, Slurm and systemd set
// them.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "smalt/export.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt::detail {

// From a file whose lines start with a key and a number, such as /proc/meminfo.
std::optional<i64> read_field(const std::filesystem::path& path, std::string_view key);

// Each result is the tightest of the process's own group and its ancestors, or absent if none sets
// a limit.
class SMALT_API Cgroups {
 public:
  // `root` stands for "/".
  explicit Cgroups(const std::filesystem::path& root = "/");

  std::optional<i64> processors() const;
  std::optional<i64> memory() const;
  // Less what the group's processes hold that cannot be reclaimed.
  std::optional<i64> available_memory() const;

 private:
  std::vector<std::filesystem::path> cpu_;
  std::vector<std::filesystem::path> memory_;
};

}  // namespace smalt::detail
