#include "runtime/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>

#include "smalt/error.hpp"

namespace smalt::detail {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

fs::filesystem_error last_error(const char* action, const fs::path& path) {
  return {action, path, std::error_code(errno, std::generic_category())};
}

// A file in `folder` that has no name yet, so that a killed process leaves nothing behind. Null
// where the file system has no such files.
File open_unnamed(const fs::path& folder) {
  constexpr mode_t kUsualMode = 0666;
  const int descriptor = access("/proc/self/fd", F_OK) == 0
                             ? open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kUsualMode)
                             : -1;
  return {descriptor < 0 ? nullptr : fdopen(descriptor, "wb"), std::fclose};
}

bool give_name(const File& unnamed, const fs::path& name) {
  return linkat(AT_FDCWD, concat("/proc/self/fd/", fileno(unnamed.get())).c_str(), AT_FDCWD,
                name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

}  // namespace

std::string read_file(const fs::path& path, std::uintmax_t limit) {
  std::string contents(std::min(fs::file_size(path), limit), '\0');
  const File file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (file) contents.resize(std::fread(contents.data(), 1, contents.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) throw last_error("cannot read", path);
  return contents;
}

void replace_file(const fs::path& path, std::string_view contents) {
  const fs::path target = fs::weakly_canonical(fs::absolute(path));  // Writes through a link.
  std::error_code ignored;
  const fs::file_status old = fs::status(target, ignored);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    errno = fs::is_directory(old) ? EISDIR : EINVAL;
    throw last_error("cannot replace", path);
  }
  const fs::path temporary =
      target.parent_path() / concat(".smalt-", std::hex, std::random_device()(), ".tmp");
  File file = open_unnamed(target.parent_path());
  const bool named = !file;
  if (named) file.reset(std::fopen(temporary.c_str(), "wbxe"));
  if (!file) throw last_error("cannot write", path);
  if (fs::exists(old)) fchmod(fileno(file.get()), static_cast<mode_t>(old.permissions()));
  if (std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0 ||
      !(named || give_name(file, temporary)) ||
      std::rename(temporary.c_str(), target.c_str()) != 0) {
    const int cause = errno;
    fs::remove(temporary, ignored);
    errno = cause;
    throw last_error("cannot write", path);
  }
}

}  // namespace smalt::detail
