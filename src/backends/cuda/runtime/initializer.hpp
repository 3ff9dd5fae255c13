// Writes plans as C++ source, for the template arguments of kernels that NVRTC compiles. Fields go
// by name, so a list that disagrees with its struct's order is a compile error, not a wrong kernel.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "smalt/error.hpp"

namespace smalt::cuda {

// ".name = value". A string is taken to be source already.
struct Field {
  template <class Value>
  Field(std::string_view name, const Value& value)
      : text(concat(std::boolalpha, '.', name, " = ", value)) {}
  Field(std::string_view name, DType value) : Field(name, concat("smalt::DType::", value)) {}

  std::string text;
};

// "type{.first = 1, .second = true}". Give the fields in the order that the struct declares them.
inline std::string designated_initializer(std::string_view type,
                                          std::initializer_list<Field> fields) {
  std::string list;
  for (const Field& field : fields) list += (list.empty() ? "" : ", ") + field.text;
  return concat(type, '{', list, '}');
}

// "type(3)".
template <class Enum>
std::string enumerator(std::string_view type, Enum value) {
  return concat(type, '(', static_cast<int>(value), ')');
}

}  // namespace smalt::cuda
