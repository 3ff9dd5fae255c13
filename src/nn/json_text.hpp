// Getting JSON from untrusted text.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace smalt::nn {

using Json = nlohmann::json;

// Copying or printing a value recurses, so deeper ones are refused.
inline constexpr int kMaxJsonDepth = 64;

// Also takes comments, trailing commas, and UTF-8 or UTF-16 byte-order marks. Throws
// std::invalid_argument, naming `what` and the line.
Json parse_json(std::string_view text, std::string_view what);
Json parse_msgpack(std::string_view bytes, std::string_view what);

// A value as a message can show it.
std::string excerpt(const Json& value);

}  // namespace smalt::nn
