// What a back end that compiles at run time needs: the kernel headers, and a cache on disk.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "smalt/export.hpp"
#include "smalt/launch.hpp"

namespace smalt::backend {

struct EmbeddedHeader {
  const char* path;  // As #include spells it.
  const char* text;
};
SMALT_API std::span<const EmbeddedHeader> embedded_headers();
SMALT_API std::string_view embedded_headers_digest();

// Whether a compiler needs no file for the kernel but its own headers and the embedded ones.
SMALT_API bool is_self_contained(const KernelSource& kernel);
// The part of a key that stands for the kernel's own headers.
SMALT_API std::string headers_key(const KernelSource& kernel);

// settings().cache_dir, or smalt/ in the user's cache folder, created if need be. Empty, after one
// warning, if it cannot be made or if others could write to it.
SMALT_API std::optional<std::filesystem::path> cache_directory();

// What `compile` returns, from the disk if any process has stored it. `key` must hold everything
// that the result depends on, apart from the embedded headers. A damaged entry is replaced.
SMALT_API std::string compile_cached(std::string_view key,
                                     const std::function<std::string()>& compile);

struct CompileStats {
  i64 compilations = 0;
  i64 cache_hits = 0;
  double seconds = 0;  // Spent compiling.
};
SMALT_API CompileStats compile_stats();

}  // namespace smalt::backend
