#include "smalt/error.hpp"

#include <array>
#include <atomic>
#include <cstdio>

namespace smalt {
namespace {

void print_warning(const std::string& message) {
  std::fprintf(stderr, "smalt: warning: %s\n", message.c_str());
}

std::atomic<WarningHandler> warning_handler = print_warning;

}  // namespace

detail::TextStream::TextStream() { imbue(std::locale::classic()); }
detail::TextStream::~TextStream() = default;
std::string detail::TextStream::text() const { return str(); }

std::string_view name_of(DType dtype) {
  static constexpr std::array kNames{"float16", "bfloat16", "float32", "float64", "int8",
                                     "int16",   "int32",    "int64",   "uint8",   "uint16",
                                     "uint32",  "uint64",   "bool"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string tuple_text(std::span<const i64> values) {
  std::string text;
  for (const i64 value : values) text += concat(text.empty() ? "" : ", ", value);
  return concat("(", text, values.size() == 1 ? ",)" : ")");
}

void set_warning_handler(WarningHandler handler) {
  warning_handler = handler != nullptr ? handler : print_warning;
}

void warn(const std::string& message) { warning_handler.load()(message); }

}  // namespace smalt
