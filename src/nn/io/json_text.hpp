// Getting JSON from untrusted text.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "smalt/kernel/types.hpp"

namespace smalt::nn {

using Json = nlohmann::json;

// Copying or printing a value recurses, so deeper ones are refused.
inline constexpr int kMaxJsonDepth = 64;

// Takes UTF-8, with comments and trailing commas. Throws std::invalid_argument, naming `what` and
// the line.
Json parse_json(std::string_view text, std::string_view what);
// A value of one byte takes dozens once parsed, hence the limit.
Json parse_msgpack(std::string_view bytes, std::string_view what, i64 max_values);

// A value as a message can show it.
std::string excerpt(const Json& value);

}  // namespace smalt::nn
