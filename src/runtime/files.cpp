#include "runtime/files.hpp"

#include <unistd.h>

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

}  // namespace

std::string read_file(const fs::path& path) {
  std::string contents(fs::file_size(path), '\0');
  const File file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (file) contents.resize(std::fread(contents.data(), 1, contents.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) throw last_error("cannot read", path);
  return contents;
}

void replace_file(const fs::path& path, std::string_view contents) {
  const fs::path target = fs::weakly_canonical(path);  // Writes through a link.
  std::error_code ignored;
  const fs::file_status old = fs::status(target, ignored);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    errno = fs::is_directory(old) ? EISDIR : EINVAL;
    throw last_error("cannot replace", path);
  }
  const fs::path temporary =
      target.parent_path() / concat(".smalt-", std::hex, std::random_device()(), ".tmp");
  const File file(std::fopen(temporary.c_str(), "wbxe"), std::fclose);
  if (!file) throw last_error("cannot write", path);
  if (fs::exists(old)) fs::permissions(temporary, old.permissions(), ignored);
  if (std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0 ||
      std::rename(temporary.c_str(), target.c_str()) != 0) {
    const int cause = errno;
    fs::remove(temporary, ignored);
    errno = cause;
    throw last_error("cannot write", path);
  }
}

}  // namespace smalt::detail
