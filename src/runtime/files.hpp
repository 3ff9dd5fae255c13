// Whole files. Both functions throw std::filesystem::filesystem_error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "smalt/export.hpp"

namespace smalt::detail {

// At most the first `limit` bytes.
std::string read_file(const std::filesystem::path& path, std::uintmax_t limit = UINTMAX_MAX);

// Readers, and a crash at any moment, find either the old file or the whole new one.
SMALT_API void replace_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace smalt::detail
