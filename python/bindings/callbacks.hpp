// Optional arguments of the clustering bindings: Python functions for the core to call while it
// runs without the GIL, and arrays.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <functional>

#include "array.hpp"

namespace smalt::python {

template <class... Arguments>
using Callback = std::optional<nb::typed<nb::callable, nb::object(Arguments...)>>;

// The values of the contiguous host array that `function` returns.
template <class Value, class... Arguments>
std::vector<Value> call_for(const nb::callable& function, const Arguments&... arguments) {
  const WithGil gil;
  const auto values =
      nb::cast<nb::ndarray<const Value, nb::c_contig, nb::device::cpu>>(function(arguments...));
  return {values.data(), values.data() + values.size()};
}

// For a function whose result is ignored. It is empty for None.
template <class... Arguments>
std::function<void(const Arguments&...)> listener(const Callback<Arguments...>& callback) {
  if (!callback) return nullptr;
  return [function = *callback](const Arguments&... arguments) {
    const WithGil gil;
    function(arguments...);
  };
}

inline std::optional<ArrayRef> optional_column(const Array* array, std::string_view what) {
  return array ? std::optional(array->column(what)) : std::nullopt;
}

inline std::optional<Matrix> optional_host_matrix(const Array* array, std::string_view what) {
  if (array == nullptr) return std::nullopt;
  if (array->queue) throw std::invalid_argument(std::string(what) + " must be on the host");
  return array->matrix(what).matrix;
}

}  // namespace smalt::python
