#include "nn/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "nn/json_text.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

// The widest first, which keeps every tensor aligned in the file.
constexpr std::array<std::pair<DType, std::string_view>, 3> kTypes{
    {{DType::int64, "I64"}, {DType::float32, "F32"}, {DType::uint32, "U32"}}};

}  // namespace

Safetensors Safetensors::parse(std::string_view file, std::string_view what, Extent extent) {
  u64 length = 0;
  if (file.size() > sizeof length) std::memcpy(&length, file.data(), sizeof length);
  if (length == 0 || file[sizeof length] != '{') {
    throw std::invalid_argument(concat(what, " is not a safetensors file"));
  }
  if (length > kMaxHeaderBytes) {
    throw std::invalid_argument(
        concat(what, " has a header of ", length, " bytes; the limit is ", kMaxHeaderBytes));
  }
  const auto truncated = [&] {
    return std::invalid_argument(concat(what, " is truncated at ", file.size(), " bytes"));
  };
  if (length > file.size() - sizeof length) throw truncated();
  const Json header =
      parse_json(file.substr(sizeof length, length), concat("the header of ", what));
  const std::string_view data = file.substr(sizeof length + length);
  Safetensors parsed;
  try {
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") {
        entry.get_to(parsed.metadata);
        continue;
      }
      if (extent == Extent::header) continue;
      const auto [first, end] = entry.at("data_offsets").get<std::array<u64, 2>>();
      if (first > end || end > data.size()) throw truncated();
      const auto dtype = entry.at("dtype").get<std::string>();
      const auto* type =
          std::ranges::find(kTypes, dtype, [](const auto& known) { return known.second; });
      parsed.tensors[name] = {type == kTypes.end() ? DType::uint8 : type->first,
                              data.substr(first, end - first)};
    }
  } catch (const Json::exception&) {
    throw std::invalid_argument(concat(what, " is corrupt: its header is not a list of tensors"));
  }
  return parsed;
}

std::string Safetensors::serialize() const {
  Json header{{"__metadata__", metadata}};
  std::vector<std::string_view> parts;
  std::size_t size = 0;
  for (const auto& [dtype, code] : kTypes) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.dtype != dtype) continue;
      header[name] = {{"dtype", code},
                      {"shape", Json::array({tensor.bytes.size() / size_of(dtype)})},
                      {"data_offsets", {size, size + tensor.bytes.size()}}};
      size += parts.emplace_back(tensor.bytes).size();
    }
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), sizeof(u64)), ' ');
  const auto length = std::bit_cast<std::array<char, sizeof(u64)>>(u64{text.size()});
  std::string file(length.begin(), length.end());
  file.reserve(length.size() + text.size() + size);
  file += text;
  for (const std::string_view part : parts) file += part;
  return file;
}

}  // namespace smalt::nn
