// An entry is one file: a checksum, the whole key, then the result. It is renamed into place, so
// readers need no lock, and processes that race write the same bytes.
#include "smalt/backend/compile_cache.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <iomanip>

#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"
#include "smalt/frontend/files.hpp"
#include "smalt/settings.hpp"

namespace smalt::backend {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestLength = 16;

std::atomic<i64> compilations = 0;
std::atomic<i64> cache_hits = 0;
std::atomic<double> compile_seconds = 0;

// FNV-1a. A collision between keys is only a miss, since entries hold their key.
std::string digest(std::string_view bytes) {
  u64 hash = 0xcbf29ce484222325U;
  for (const char byte : bytes) hash = (hash ^ static_cast<u8>(byte)) * 0x100000001b3U;
  return concat(std::hex, std::setw(kDigestLength), std::setfill('0'), hash);
}

void warn_not_caching(const std::string& reason) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  warn(concat("compiled kernels are not being kept, because ", reason,
              ". Set SMALT_CACHE_DIR to a folder of your own"));
}

std::optional<fs::path> configured_directory() {
  if (const auto chosen = settings().cache_dir.get(); !chosen.empty()) return fs::absolute(chosen);
  const auto caches = environment("XDG_CACHE_HOME");
  if (caches && fs::path(*caches).is_absolute()) return fs::path(*caches) / "smalt";
  const auto home = environment("HOME");
  if (home && fs::path(*home).is_absolute()) return fs::path(*home) / ".cache" / "smalt";
  return std::nullopt;
}

std::optional<std::string> read_entry(const fs::path& path, std::string_view label) {
  std::string entry;
  try {
    entry = detail::read_file(path);
  } catch (const fs::filesystem_error&) {
    return std::nullopt;
  }
  const std::string_view body =
      std::string_view(entry).substr(std::min(kDigestLength, entry.size()));
  if (!entry.starts_with(digest(body)) || !body.starts_with(label)) return std::nullopt;
  return std::string(body.substr(label.size()));
}

void write_entry(const fs::path& path, const std::string& body) {
  try {
    detail::replace_file(path,
                         [&](const detail::WriteBytes& write) { write(digest(body) + body); });
  } catch (const fs::filesystem_error& error) {
    warn_not_caching(
        concat(path.parent_path(), " cannot be written (", error.code().message(), ")"));
  }
}

}  // namespace

bool is_self_contained(const KernelSource& kernel) {
  // It errs towards "no", which costs only time: a directive in a comment counts.
  const auto is_known = [&](std::string_view rest) {
    const auto open = rest.find_first_not_of(" \t");
    if (open == std::string::npos || (rest[open] != '<' && rest[open] != '"')) return false;
    const std::string name(rest.substr(open + 1, rest.find_first_of(">\"", open + 1) - open - 1));
    return kernel.headers.contains(name) ||
           std::ranges::any_of(embedded_headers(),
                               [&](const auto& one) { return name == one.path; });
  };
  const auto reads_only_known = [&](std::string_view text) {
    constexpr std::string_view kInclude = "include";
    for (auto at = text.find('#'); at != std::string::npos; at = text.find('#', at + 1)) {
      const auto word = text.substr(std::min(text.find_first_not_of(" \t", at + 1), text.size()));
      if (word.starts_with(kInclude) ? !is_known(word.substr(kInclude.size()))
                                     : word.starts_with("embed") || word.starts_with("import")) {
        return false;
      }
    }
    return text.find("__has_include") == std::string::npos;
  };
  return reads_only_known(kernel.source) &&
         std::ranges::all_of(kernel.headers,
                             [&](const auto& one) { return reads_only_known(one.second); });
}

std::string headers_key(const KernelSource& kernel) {
  std::string key;
  for (const auto& [name, text] : kernel.headers) key += concat(name, ' ', text.size(), '\n', text);
  return key;
}

std::optional<fs::path> cache_directory() {
  auto directory = configured_directory();
  if (!directory) {
    warn_not_caching("HOME is not set to an absolute path");
    return std::nullopt;
  }
  std::error_code failure;
  fs::create_directories(directory->parent_path(), failure);
  struct stat status{};
  if ((mkdir(directory->c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      stat(directory->c_str(), &status) != 0) {
    const std::string reason = std::strerror(errno);
    warn_not_caching(concat(*directory, " cannot be created (", reason, ")"));
    return std::nullopt;
  }
  // Entries are code that we will run. A folder that root filled ahead of time is trusted too.
  if ((status.st_uid != geteuid() && status.st_uid != 0) ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    warn_not_caching(concat("other users can write to ", *directory));
    return std::nullopt;
  }
  return directory;
}

std::string compile_cached(std::string_view key, const std::function<std::string()>& compile) {
  const std::string label = concat(embedded_headers_digest(), ' ', key.size(), ' ', key);
  std::optional<fs::path> path = cache_directory();
  if (path) {
    *path /= digest(label) + ".kernel";
    if (auto stored = read_entry(*path, label)) {
      ++cache_hits;
      return std::move(*stored);
    }
  }
  const auto start = std::chrono::steady_clock::now();
  std::string result = compile();
  ++compilations;
  compile_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (path) write_entry(*path, label + result);
  return result;
}

CompileStats compile_stats() { return {compilations, cache_hits, compile_seconds}; }

}  // namespace smalt::backend
