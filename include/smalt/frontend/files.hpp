// Whole files. Everything here throws std::filesystem::filesystem_error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "smalt/export.hpp"

namespace smalt::detail {

// At most the first `limit` bytes.
std::string read_file(const std::filesystem::path& path, std::uintmax_t limit = UINTMAX_MAX);

// The one way to write a file. The contents go to a draft, and `path` is untouched until commit().
// Apart from that, `path` is treated as opening it for writing would treat it: links are followed,
// a read-only file is refused, and the owner, permissions and attributes stay.
//
// The draft is renamed into place, so readers and a crash find the old file or the whole new one.
// Where a new file could not pass for the old (a pipe or device, a second hard link, another user's
// file, a read-only folder), the finished draft is copied into it, after reserving the space.
class SMALT_API FileReplacement {
 public:
  explicit FileReplacement(std::filesystem::path path);
  FileReplacement(const FileReplacement&) = delete;
  FileReplacement& operator=(const FileReplacement&) = delete;
  ~FileReplacement() { discard(); }

  // The draft, which can be read and sought too.
  int descriptor() const { return draft_; }
  void write(std::string_view bytes) const;
  void commit();
  void discard() noexcept;

 private:
  bool start_draft(const std::filesystem::path& folder, unsigned mode);
  bool rename_into_place();
  void copy_into_place() const;
  [[noreturn]] void fail() const;

  std::filesystem::path path_;    // As it was given.
  std::filesystem::path target_;  // Where its links lead, or empty if the draft must be copied.
  std::filesystem::path draft_name_;
  bool draft_is_named_ = false;
  int draft_ = -1;
};

using WriteBytes = std::function<void(std::string_view bytes)>;

SMALT_API void replace_file(const std::filesystem::path& path,
                            const std::function<void(const WriteBytes& write)>& produce);

// Throws what replacing the file would, as far as that can be known beforehand.
inline void check_replaceable(const std::filesystem::path& path) { FileReplacement{path}; }

}  // namespace smalt::detail
