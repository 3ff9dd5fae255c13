// Smalt reports every failure as a standard exception: std::invalid_argument for a bad value,
// std::runtime_error for a failure of the machine, and the two refinements below.
#pragma once

#include <locale>
#include <new>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "smalt/export.hpp"
#include "smalt/kernel/dtype.hpp"

namespace smalt {

// An array or value of the wrong type.
class SMALT_API TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

class SMALT_API OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // A string that copies without throwing.
};

SMALT_API std::string_view name_of(DType dtype);
inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

namespace detail {
// Out of line, since a stream's construction is long and there are hundreds of messages.
class SMALT_API TextStream : public std::ostringstream {
 public:
  TextStream();
  ~TextStream() override;
  std::string text() const;
};

// Chooses among the many overloads once for each type, not for each part of each message.
template <class Part>
void write_part(std::ostream& out, const Part& part) {
  out << part;
}
}  // namespace detail

// Whatever the global locale: the text goes into files and generated source too.
template <class... Parts>
std::string concat(const Parts&... parts) {
  detail::TextStream out;
  (detail::write_part<std::decay_t<const Parts>>(out, parts), ...);
  return out.text();
}

// A shape or an index, as Python prints it: "(3, 4)" or "(3,)".
SMALT_API std::string tuple_text(std::span<const i64> values);

// Warnings go to standard error unless a front end takes them. A handler may throw.
using WarningHandler = void (*)(const std::string& message);
SMALT_API void set_warning_handler(WarningHandler handler);
SMALT_API void warn(const std::string& message);

}  // namespace smalt
