#include "nn/io/json_text.hpp"

#include <algorithm>
#include <clocale>
#include <locale>
#include <nlohmann/json.hpp>

#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

// The parser reads numbers with strtod, which follows the thread's C locale.
class ClassicLocale {
 public:
  ClassicLocale() = default;
  ClassicLocale(const ClassicLocale&) = delete;
  ClassicLocale& operator=(const ClassicLocale&) = delete;
  ~ClassicLocale() { uselocale(previous_); }

 private:
  static locale_t classic() {
    static auto* const locale = newlocale(LC_ALL_MASK, "C", nullptr);
    return locale;
  }

  locale_t previous_ = uselocale(classic());
};

// Where the string or comment that starts at `at` ends; `at` itself if neither does.
std::size_t end_of_span(std::string_view text, std::size_t at) {
  if (text[at] == '"') {
    do {
      at += text[at] == '\\' ? 2 : 1;
    } while (at < text.size() && text[at] != '"');
    return at + 1;
  }
  if (text.substr(at, 2) == "//") return std::min(text.find_first_of("\r\n", at), text.size());
  if (text.substr(at, 2) == "/*") return std::min(text.find("*/", at + 2), text.size()) + 2;
  return at;
}

// Turns trailing commas into spaces, so that the parser's positions stay true, and limits depth.
void make_strict(std::string& text, std::string_view what) {
  int depth = 0;
  char* pending_comma = nullptr;
  char previous = '[';
  for (std::size_t at = 0; at < text.size();) {
    const char next = text[at];
    const std::size_t end = std::max(end_of_span(text, at), at + 1);
    if (next != '/' && !std::isspace(next, std::locale::classic())) {
      const bool closes = next == '}' || next == ']';
      if (closes && pending_comma != nullptr) *pending_comma = ' ';
      depth += int{next == '{' || next == '['} - int{closes};
      pending_comma = next == ',' && previous != '{' && previous != '[' ? &text[at] : nullptr;
      previous = next;
    }
    if (depth > kMaxJsonDepth) {
      throw std::invalid_argument(concat(what, " is nested more than ", kMaxJsonDepth, " deep"));
    }
    at = end;
  }
}

// Without the library's own prefix, and safe to show whatever bytes it quotes.
std::string reason_of(const Json::exception& error) {
  std::string reason = error.what();
  reason.erase(0, reason.find("] ") + 2);
  std::ranges::replace_if(reason, [](char c) { return c < ' ' || c > '~'; }, '?');
  return reason.substr(0, 300);
}

// The MessagePack reader recurses and trusts stated lengths, so a first pass checks both.
class SizeCheck final : public Json::json_sax_t {
 public:
  explicit SizeCheck(i64 max_values) : values_left_(max_values) {}

  bool too_many() const { return values_left_ < 0; }

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool key(string_t& /*value*/) override { return count(); }
  bool start_object(std::size_t /*size*/) override { return count() && ++depth_ <= kMaxJsonDepth; }
  bool start_array(std::size_t /*size*/) override { return count() && ++depth_ <= kMaxJsonDepth; }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  bool count() { return --values_left_ >= 0; }

  i64 values_left_;
  int depth_ = 0;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  const ClassicLocale locale;
  std::string strict(text);
  make_strict(strict, what);
  try {
    return Json::parse(strict, nullptr, true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    throw std::invalid_argument(concat(what, " is not valid JSON: ", reason_of(error)));
  }
}

Json parse_msgpack(std::string_view bytes, std::string_view what, i64 max_values) {
  SizeCheck check(max_values);
  if (!Json::sax_parse(bytes, &check, Json::input_format_t::msgpack)) {
    throw std::invalid_argument(check.too_many()
                                    ? concat(what, " has more than ", max_values, " values")
                                    : concat(what, " is neither JSON nor whole MessagePack"));
  }
  return Json::from_msgpack(bytes);
}

std::string excerpt(const Json& value) {
  constexpr std::size_t kLongest = 60;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace smalt::nn
