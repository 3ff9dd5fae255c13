// Whole files. Both functions throw std::filesystem::filesystem_error.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace smalt::detail {

std::string read_file(const std::filesystem::path& path);

// Readers, and a crash at any moment, find either the old file or the whole new one.
void replace_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace smalt::detail
