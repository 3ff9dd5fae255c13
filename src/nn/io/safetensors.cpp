#include "nn/io/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "nn/io/json_text.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

// The widest first, which keeps every tensor aligned in the file.
constexpr std::array<std::pair<DType, std::string_view>, 3> kTypes{
    {{DType::int64, "I64"}, {DType::float32, "F32"}, {DType::uint32, "U32"}}};

}  // namespace

Safetensors Safetensors::parse(std::string_view start, i64 file_size, std::string_view what) {
  u64 length = 0;
  if (start.size() > sizeof length) std::memcpy(&length, start.data(), sizeof length);
  if (length == 0 || start[sizeof length] != '{') {
    throw std::invalid_argument(concat(what, " is not a safetensors file"));
  }
  if (length > kMaxHeaderBytes) {
    throw std::invalid_argument(
        concat(what, " has a header of ", length, " bytes; the limit is ", kMaxHeaderBytes));
  }
  const auto truncated = [&] {
    return std::invalid_argument(concat(what, " is truncated at ", file_size, " bytes"));
  };
  if (length > start.size() - sizeof length) throw truncated();
  const Json header =
      parse_json(start.substr(sizeof length, length), concat("the header of ", what));
  const u64 data_start = sizeof length + length;
  Safetensors parsed;
  try {
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") {
        entry.get_to(parsed.metadata);
        continue;
      }
      const auto [first, end] = entry.at("data_offsets").get<std::array<u64, 2>>();
      if (first > end || end > file_size - data_start) throw truncated();
      const auto dtype = entry.at("dtype").get<std::string>();
      const auto* type =
          std::ranges::find(kTypes, dtype, [](const auto& known) { return known.second; });
      parsed.tensors[name] = {type == kTypes.end() ? DType::uint8 : type->first,
                              static_cast<i64>(end - first), static_cast<i64>(data_start + first)};
    }
  } catch (const Json::exception&) {
    throw std::invalid_argument(concat(what, " is corrupt: its header is not a list of tensors"));
  }
  return parsed;
}

std::string Safetensors::header(i64 padding) const {
  Json entries{{"__metadata__", metadata}};
  i64 size = 0;
  for (const std::string& name : file_order()) {
    const Tensor& tensor = tensors.at(name);
    const auto* type =
        std::ranges::find(kTypes, tensor.dtype, [](const auto& known) { return known.first; });
    entries[name] = {{"dtype", type->second},
                     {"shape", Json::array({tensor.bytes / size_of(tensor.dtype)})},
                     {"data_offsets", {size, size + tensor.bytes}}};
    size += tensor.bytes;
  }
  std::string text = entries.dump();
  text.resize(round_up(text.size() + padding, sizeof(u64)), ' ');
  const auto length = std::bit_cast<std::array<char, sizeof(u64)>>(u64{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

std::vector<std::string> Safetensors::file_order() const {
  std::vector<std::string> names;
  for (const auto& [dtype, code] : kTypes) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.dtype == dtype) names.push_back(name);
    }
  }
  return names;
}

}  // namespace smalt::nn
