#include "smalt/frontend/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "smalt/error.hpp"

namespace smalt::detail {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr mode_t kUsualMode = 0666;
constexpr mode_t kPrivateMode = 0600;

fs::filesystem_error last_error(const char* action, const fs::path& path) {
  return {action, path, std::error_code(errno, std::generic_category())};
}

// Also to a file that is not there yet. The caller has seen that the links do not loop.
fs::path follow_links(fs::path path) {
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);
  return path;
}

// Extended attributes hold access control lists too.
bool copy_attributes(const fs::path& from, int to) {
  constexpr std::size_t kLargest = 1 << 16;  // Linux's limit, on the list and on a value.
  std::vector<char> names(kLargest);
  std::vector<char> value(kLargest);
  fremovexattr(to, "system.posix_acl_access");  // The folder's default, which `from` may lack.
  const ssize_t length = listxattr(from.c_str(), names.data(), names.size());
  for (ssize_t at = 0; at < length; at += static_cast<ssize_t>(std::strlen(&names[at])) + 1) {
    const char* const name = &names[at];
    if (std::strcmp(name, "security.capability") == 0) continue;  // A write clears it.
    const ssize_t size = getxattr(from.c_str(), name, value.data(), value.size());
    if (size < 0 || fsetxattr(to, name, value.data(), size, 0) != 0) return false;
  }
  return true;
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

}  // namespace

std::string read_file(const fs::path& path, std::uintmax_t limit) {
  std::string contents(std::min(fs::file_size(path), limit), '\0');
  const File file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (file) contents.resize(std::fread(contents.data(), 1, contents.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) throw last_error("cannot read", path);
  return contents;
}

FileReplacement::FileReplacement(fs::path path) : path_(std::move(path)) {
  if (path_.native().find('\0') != std::string::npos) {
    throw std::invalid_argument("the path holds a null byte; remove it");
  }
  struct stat old{};
  if (stat(path_.c_str(), &old) != 0) {
    if (errno != ENOENT || path_.empty()) fail();
    target_ = follow_links(fs::absolute(path_));
    errno = EISDIR;
    if (!target_.has_filename() || !start_draft(target_.parent_path(), kUsualMode)) fail();
    return;
  }
  errno = EISDIR;
  if (S_ISDIR(old.st_mode) || faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS) != 0) fail();
  // A link in /proc may lead to a file that has lost its name.
  std::error_code ignored;
  const fs::path target = follow_links(fs::absolute(path_));
  const bool beside = S_ISREG(old.st_mode) && fs::equivalent(target, path_, ignored) &&
                      start_draft(target.parent_path(), kPrivateMode);
  if (!beside && !start_draft(fs::temp_directory_path(), kPrivateMode)) fail();
  // Writing clears the set-user-ID and set-group-ID bits.
  if (beside && old.st_nlink == 1 && fchown(draft_, old.st_uid, old.st_gid) == 0 &&
      copy_attributes(target, draft_) && fchmod(draft_, old.st_mode & ACCESSPERMS) == 0) {
    target_ = target;
  }
}

// Where the file system allows, the draft has no name yet, so a killed process leaves nothing.
bool FileReplacement::start_draft(const fs::path& folder, unsigned mode) {
  draft_name_ = folder / concat(".smalt-", std::hex, std::random_device()(), ".tmp");
  if (access("/proc/self/fd", F_OK) == 0) {
    draft_ = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
  }
  if (draft_ < 0) {
    draft_ = open(draft_name_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
    draft_is_named_ = draft_ >= 0;
  }
  return draft_ >= 0;
}

void FileReplacement::write(std::string_view bytes) const {
  if (!write_all(draft_, bytes)) fail();
}

void FileReplacement::commit() {
  if (target_.empty() || !rename_into_place()) copy_into_place();
  discard();
}

// False where only the renaming is refused, as it is for a file mounted into a container.
bool FileReplacement::rename_into_place() {
  if (fsync(draft_) != 0) fail();
  if (!draft_is_named_) {
    draft_is_named_ = linkat(AT_FDCWD, concat("/proc/self/fd/", draft_).c_str(), AT_FDCWD,
                             draft_name_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }
  if (draft_is_named_ && std::rename(draft_name_.c_str(), target_.c_str()) == 0) {
    draft_is_named_ = false;
    return true;
  }
  if (errno != EBUSY && errno != EXDEV && errno != EPERM) fail();
  return false;
}

void FileReplacement::copy_into_place() const {
  const int to = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, kUsualMode);
  if (to < 0) fail();
  const std::unique_ptr<const int, void (*)(const int*)> closing(
      &to, [](const int* descriptor) { close(*descriptor); });
  struct stat file{};
  const bool regular = fstat(to, &file) == 0 && S_ISREG(file.st_mode);
  const off_t size = lseek(draft_, 0, SEEK_END);
  // A full disk must show before the old contents are touched.
  if (regular && size > 0 && fallocate(to, FALLOC_FL_KEEP_SIZE, 0, size) != 0 &&
      errno != EOPNOTSUPP) {
    fail();
  }
  std::vector<char> piece(1 << 20);
  for (off_t done = 0; done < size;) {
    const ssize_t count = pread(draft_, piece.data(), piece.size(), done);
    if (count <= 0 || !write_all(to, {piece.data(), static_cast<std::size_t>(count)})) fail();
    done += count;
  }
  if (regular && (ftruncate(to, size) != 0 || fsync(to) != 0)) fail();
}

void FileReplacement::discard() noexcept {
  if (std::exchange(draft_is_named_, false)) unlink(draft_name_.c_str());
  if (draft_ >= 0) close(std::exchange(draft_, -1));
}

void FileReplacement::fail() const { throw last_error("cannot write", path_); }

void replace_file(const fs::path& path, const std::function<void(const WriteBytes&)>& produce) {
  FileReplacement file(path);
  produce([&](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

}  // namespace smalt::detail
